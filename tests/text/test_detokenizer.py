import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jinfer.text.parsing.stop_strings import StopFilter, hold_back
from jinfer.text.tokenizer.detokenizer import Detokenizer
from tests.text.vocabularies import byte_level, sentencepiece, tokenizer_of

SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=200)
LETTERS = "He l世😀\ufffd"


@pytest.fixture(scope="module", params=[byte_level, sentencepiece])
def tokenizer(request):
    return tokenizer_of(request.param(add_space_prefix=False))


def streamed(stream, ids):
    return [*map(stream.push, ids), stream.finish()]


def filtered(pieces, stop):
    """What is sent at once, what is sent at the end, and the stop string."""
    sent = []
    stops = StopFilter(stop, sent.append)
    for piece in pieces:
        stops.write(piece)
    stops.flush()
    return "".join(sent[:-1]), sent[-1], stops.stopped_by


def cut_at_stop(text, stop):
    for end in range(len(text) + 1):
        found = [string for string in stop if text[:end].endswith(string)]
        if found:
            return text[: end - len(max(found, key=len))], max(found, key=len)
    return text, None


@SEEDED
@given(data=st.data())
def test_any_tokens_stream_as_they_decode(tokenizer, data):
    ids = data.draw(st.lists(st.integers(0, 270) | st.integers(0, tokenizer.vocab_size - 1), max_size=40))
    assert "".join(streamed(Detokenizer(tokenizer), ids)) == tokenizer.decode(ids)


@SEEDED
@given(
    runs=st.lists(st.text(LETTERS, max_size=6), max_size=8),
    stop=st.lists(st.text(LETTERS, min_size=1, max_size=3), max_size=4),
    lost=st.integers(0, 2),
)
def test_the_stream_ends_before_the_first_stop_string(tokenizer, runs, stop, lost):
    ids = [token_id for run in runs for token_id in tokenizer.encode(run)][: -lost or None]
    sent, rest, stopped_by = filtered(streamed(Detokenizer(tokenizer), ids), stop)
    assert (sent + rest, stopped_by) == cut_at_stop(tokenizer.decode(ids), stop)


@SEEDED
@given(st.text("ab", max_size=8), st.lists(st.text("ab", min_size=1, max_size=5), max_size=3))
def test_no_more_is_held_than_could_start_a_marker(text, markers):
    starts = {marker[:size] for marker in markers for size in range(len(marker))} | {""}
    held = max((start for start in starts if text.endswith(start)), key=len)
    assert hold_back(text, markers) == (text.removesuffix(held), held)


def test_a_character_is_sent_whole_and_a_cut_one_is_replaced(tokenizer):
    ids = tokenizer.encode("😀")
    assert streamed(Detokenizer(tokenizer), ids) == [""] * (len(ids) - 1) + ["😀", ""]
    assert streamed(Detokenizer(tokenizer), ids[:-1]) == [""] * (len(ids) - 1) + ["\ufffd"]


def test_a_near_miss_is_held_and_then_sent():
    assert filtered("Hello world", ["world!"]) == ("Hello ", "world", None)


def test_a_reply_keeps_the_space_that_parts_it_from_its_prompt():
    tokenizer = tokenizer_of(sentencepiece())
    assert "".join(streamed(Detokenizer(tokenizer), tokenizer.encode("world"))) == " world"
