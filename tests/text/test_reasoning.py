import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jinfer.text.reasoning import ReasoningSplitter

PLAIN, THINKING = "assistant\n", "assistant\n<think>\n"


def split(prompt, chunks):
    splitter = ReasoningSplitter(prompt)
    reasoning, answer = zip(*map(splitter.push, chunks), splitter.finish(), strict=True)
    return "".join(reasoning), "".join(answer)


def split_whole(prompt, reply):
    if prompt == PLAIN and not reply.lstrip().startswith("<think>"):
        return "", reply
    reasoning, closed, answer = reply.lstrip().removeprefix("<think>").partition("</think>")
    return reasoning.strip() if closed else reasoning.lstrip(), answer.lstrip()


@pytest.mark.parametrize(
    ("prompt", "reply", "expected"),
    [
        (PLAIN, "\n<think>\nOne.\n\nTwo.\n</think>\n\nYes.\n", ("One.\n\nTwo.", "Yes.\n")),
        (PLAIN, "<think>\n\n</think>\n\nYes.", ("", "Yes.")),
        (PLAIN, "  Yes. ", ("", "  Yes. ")),
        (PLAIN, "Use <think>a</think>.", ("", "Use <think>a</think>.")),
        (PLAIN, " <thin", ("", " <thin")),
        (THINKING, "Hmm.\n</think>\n\nSay </think>.", ("Hmm.", "Say </think>.")),
        (THINKING, "<think>Hmm.</think>Yes.", ("Hmm.", "Yes.")),
        (THINKING, "Cut at </thi", ("Cut at </thi", "")),
        (THINKING + "\n</think>\n\n", "Yes.</think>", ("", "Yes.</think>")),
        ("user\nWhat is <think>?\n" + PLAIN, "A tag.", ("", "A tag.")),
    ],
)
def test_replies(prompt, reply, expected):
    assert split(prompt, list(reply)) == expected
    for cut in range(len(reply) + 1):
        assert split(prompt, [reply[:cut], reply[cut:]]) == expected


@settings(derandomize=True, deadline=None, database=None, max_examples=500)
@given(
    st.sampled_from([PLAIN, THINKING]),
    st.lists(st.sampled_from(["<think>", "</think>", "<", "</th", "think>", " ", "\n", "a"]), max_size=10).map("".join),
    st.lists(st.integers(0, 40)).map(sorted),
)
def test_cuts_change_nothing(prompt, reply, cuts):
    chunks = [reply[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    assert split(prompt, chunks) == split_whole(prompt, reply)


def test_text_is_sent_as_soon_as_it_is_known():
    splitter = ReasoningSplitter(THINKING)
    deltas = [splitter.push(text) for text in ["a <", "b\n", "</think>", "\nc "]]
    assert deltas == [("a", ""), (" <b", ""), ("", ""), ("", "c ")]
