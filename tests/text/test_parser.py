"""Reading a reply: thinking, answer and each tool format, wherever the stream is cut."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jinfer.text.parsing.parser import ReplyParser
from jinfer.text.parsing.reply_format import ReplyFormat
from tests.text.replies import TEMPLATES, TOOLS, read, turn_of

PROPERTY = settings(derandomize=True, deadline=None, database=None, max_examples=150)
REPLY_FORMATS = {tool_format: turn_of(tool_format, tools=TOOLS).reply_format for tool_format in TEMPLATES}


def xml_call(name, **values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def at_every_split(reply_format, reply, truncated=False):
    whole = read(reply_format, [reply], truncated)
    assert read(reply_format, reply, truncated) == whole
    for at in range(len(reply)):
        assert read(reply_format, [reply[:at], reply[at:]], truncated) == whole
    return whole


@pytest.mark.parametrize(
    ("start", "reply", "expected"),
    [
        ("free", "\n<think>\nOne.\n\nTwo.\n</think>\n\nYes.\n", ("One.\n\nTwo.", "Yes.\n")),
        ("free", "<think>\n\n</think>\n\nYes.", ("", "Yes.")),
        ("free", "  Yes. ", ("", "  Yes. ")),
        ("free", "Use <think>a</think>.", ("", "Use <think>a</think>.")),
        ("free", " <thin", ("", " <thin")),
        ("free", xml_call("now"), ("", xml_call("now"))),
        ("opened", "Hmm.\n</think>\n\nSay </think>.", ("Hmm.", "Say </think>.")),
        ("opened", "<think>Hmm.</think>Yes.", ("Hmm.", "Yes.")),
        ("opened", "Cut at </thi", ("Cut at </thi", "")),
        ("thinking", " on.</think>Yes.", (" on.", "Yes.")),
        ("answer", " <think>a", ("", " <think>a")),
    ],
)
def test_thinking(start, reply, expected):
    assert at_every_split(ReplyFormat(start), reply) == (*expected, [])


@pytest.mark.parametrize(("format", "reasoning"), [("none", ""), ("deepseek-legacy", "Hm.")])
@pytest.mark.parametrize(("start", "opening"), [("opened", ""), ("free", "<think>\n")])
def test_thinking_inline(format, reasoning, start, opening):
    result = at_every_split(ReplyFormat(start, format), f"{opening}Hm.\n</think>\n\nYes.")
    assert result == (reasoning, "<think>\nHm.\n</think>\n\nYes.", [])


LS = xml_call("run", command="ls")
RUN_LS = ("run", {"command": "ls"})
MENTION = "Use <tool_call> with <function=run>, as in <tool_call><function=run> or\n<tool_call>\n<function=other>"


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (f"Hm.\n</think>\n\nOn it.\n\n{LS}\n{xml_call('now')}\n", ("Hm.", "On it.", [RUN_LS, ("now", {})])),
        (f"Hm.\n{LS}\n{LS}", ("Hm.", "", [RUN_LS, RUN_LS])),
        (f"Hm.{LS}\n</think>\n\nDone.", ("Hm.", "Done.", [RUN_LS])),
        (f"{MENTION}</think>{LS}", (MENTION, "", [RUN_LS])),
        (f"</think>{xml_call('other')} <tool_call>", ("", f"{xml_call('other')} <tool_call>", [])),
        *(
            ("</think>" + LS.replace(missing, ""), ("", "", [RUN_LS]))
            for missing in ["</parameter>\n", "</function>\n", "\n</tool_call>", "\n</function>\n</tool_call>"]
        ),
        (
            xml_call("run", timeout=5, command="ls").replace("</parameter>\n", ""),
            ("", "", [("run", {"timeout": 5, "command": "ls"})]),
        ),
        (LS.replace("ls\n", "ls"), ("", "", [RUN_LS])),
        (LS.replace("</function>", "<parameter=command>\nrm\n</parameter>\n</function>"), ("", "", [RUN_LS])),
    ],
)
def test_qwen_xml_calls(reply, expected):
    assert at_every_split(REPLY_FORMATS["qwen_xml"], reply) == expected


UNTAGGED = LS.removeprefix("<tool_call>\n")


@pytest.mark.parametrize(
    ("before", "is_call"),
    [
        ("", True),
        ("On it.\n\n", True),
        ("```sh\nls\n```\n", True),
        ("```ls``` lists them.\n", True),
        ("Like ", False),
        ("Like\n    ", False),
        ("```\n", False),
        ("So:\n  ~~~xml\n```\n", False),
        ("````md\n```\nls\n```\n", False),
        ("```\n```sh\n", False),
    ],
)
def test_a_call_without_its_opening_tag(before, is_call):
    expected = (before.rstrip(), [RUN_LS]) if is_call else (before + UNTAGGED, [])
    assert at_every_split(REPLY_FORMATS["qwen_xml"], f"Hm.</think>\n\n{before}{UNTAGGED}") == ("Hm.", *expected)


def test_calls_without_tags_follow_each_other_but_need_a_known_name_and_the_answer():
    bare = UNTAGGED.removesuffix("\n</tool_call>")
    assert at_every_split(REPLY_FORMATS["qwen_xml"], f"</think>{bare}\n{LS}\n{bare}") == ("", "", [RUN_LS] * 3)
    other = bare.replace("run", "other")
    assert at_every_split(REPLY_FORMATS["qwen_xml"], f"Hm.\n{bare}</think>{other}") == (f"Hm.\n{bare}", other, [])


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        *(
            ("code", text, text)
            for text in [
                "007",
                "123",
                "true",
                "",
                '  a && b > "c\\n" <div>日🙂</div>\n\n',
                "\n\tindented",
                "<a>\n  <parameter>x</parameter>\n<parameter>y</parameter>\n</function>\n</parameter>\nz </think>",
            ]
        ),
        *(("on", text, value) for text, value in [("True", True), ("false", False), (" true ", True)]),
        *(("note", text, value) for text, value in [("None", None), ("null", None), ("12", "12"), ('"a"', '"a"')]),
        *(("size", text, value) for text, value in [("7", 7), ("007", "007"), ("3", "3"), ("NaN", "NaN")]),
        *(("mode", text, value) for text, value in [("1", "1"), ("2", 2), ("None", None)]),
        ("path", '[{"x": 1}]', [{"x": 1}]),
        ("again", "False", False),
        ("unknown", '{"a": [1]}', {"a": [1]}),
        ("unknown", "[1, 2", "[1, 2"),
    ],
)
def test_the_schema_gives_a_value_its_type(key, written, value):
    [(_, arguments)] = read(REPLY_FORMATS["qwen_xml"], xml_call("mix", **{key: written}))[2]
    assert json.dumps(arguments) == json.dumps({key: value})


ARGUMENTS = {"timeout": 1, "command": '}" \\</tool_call>é'}
CALL = json.dumps({"name": "run", "arguments": ARGUMENTS})
RUN = "run", ARGUMENTS


@pytest.mark.parametrize(
    ("tool_format", "reply", "expected"),
    [
        (
            "hermes",
            f"Sure.\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}</tool_call>",
            ("", "Sure.", [RUN, RUN]),
        ),
        ("hermes", f"<think>A <tool_call> tag.\n<tool_call>\n{CALL}", ("A <tool_call> tag.", "", [RUN])),
        ("hermes", '<tool_call>{"name": "now"}</tool_call>', ("", "", [("now", {})])),
        ("hermes", '<tool_call>{"name": "x"}', ("", '<tool_call>{"name": "x"}', [])),
        ("smollm", f"<tool_call>[\n{CALL},\n{CALL}\n]</tool_call>", ("", "", [RUN, RUN])),
        ("smollm", "<tool_call>[]</tool_call>", ("", "", [])),
        ("llama", "\n" + CALL.replace("arguments", "parameters"), ("", "", [RUN])),
        ("llama", '{"type": "function", "name": "now", "parameters": {}}', ("", "", [("now", {})])),
        ("llama", ' {"name": "Ann"}', ("", ' {"name": "Ann"}', [])),
        ("llama", f"Like {CALL}", ("", f"Like {CALL}", [])),
    ],
)
def test_calls_as_json(tool_format, reply, expected):
    assert at_every_split(REPLY_FORMATS[tool_format], reply) == expected


def test_tags_inside_a_constrained_answer_are_its_text():
    reply_format = ReplyFormat(**vars(turn_of("hermes", tools=TOOLS).reply_format) | {"constrained": True})
    assert read(reply_format, f"[<tool_call>{CALL}") == ("", f"[<tool_call>{CALL}", [])
    assert read(reply_format, f"<tool_call>{CALL}") == ("", "", [RUN])


@pytest.mark.parametrize(
    ("tool_format", "reply"), [("qwen_xml", xml_call("run", **ARGUMENTS)), ("hermes", f"<tool_call>{CALL}")]
)
def test_a_cut_call_is_a_start_of_the_whole_one(tool_format, reply):
    [(_, whole)] = read(REPLY_FORMATS[tool_format], [reply], truncated=True)[2]
    for end in range(reply.index("run") + 4, len(reply)):
        _, text, [(_, arguments)] = read(REPLY_FORMATS[tool_format], [reply[:end]], truncated=True)
        assert whole.startswith(arguments) and not text


PIECES = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_call>\n<function=mix>\n", "</function>", "<", "\n"),
    *("<parameter=code>", "<parameter=size>\n", "<parameter=path>\n", "\n</parameter>\n", "</parameter>", " ", "7"),
    *('\n{"name": "run"', ', "arguments": ', "{", "}", "[", "]", ",", '"', "\\", "a" * 70),
    *("<function=mix>", "```", "~"),
]


@PROPERTY
@given(st.lists(st.sampled_from(PIECES), max_size=16).map("".join), st.lists(st.integers(0, 200)).map(sorted))
def test_cuts_change_nothing(reply, cuts):
    chunks = [reply[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    for reply_format in REPLY_FORMATS.values():
        assert (
            read(reply_format, chunks, truncated=True)
            == read(reply_format, [reply], truncated=True)
            == read(reply_format, reply, truncated=True)
        )


@pytest.mark.parametrize("filler", ["a", " ", "<", "`", "\n</parameter"])
@pytest.mark.parametrize(
    ("tool_format", "start"),
    [
        ("qwen_xml", ""),
        ("qwen_xml", "</think>"),
        ("qwen_xml", "</think><tool_call>"),
        ("qwen_xml", "<tool_call>\n<function=mix>\n<parameter=note>\n"),
        ("hermes", '<tool_call>{"name": "run", "arguments": {"command": "'),
        ("llama", ""),
    ],
)
def test_work_is_linear_since_little_is_ever_read_twice(tool_format, start, filler):
    parser = ReplyParser(REPLY_FORMATS[tool_format])
    for text in [start, *[filler * 5] * 300]:
        parser.push(text)
        assert len(parser.scanner.text) < 512


@pytest.mark.parametrize(
    ("tool_format", "start"),
    [
        ("qwen_xml", "<tool_call>\n<function=run>\n<parameter=command>\na"),
        ("qwen_xml", "<tool_call>\n<function=mix>\n<parameter=note>\n" + "a" * 70),
        ("qwen_xml", '<tool_call>\n<function=mix>\n<parameter=path>\n["'),
        ("smollm", '<tool_call>[{"name": "run", "arguments": {"command": "'),
    ],
)
def test_a_long_value_is_sent_as_it_comes(tool_format, start):
    parser = ReplyParser(REPLY_FORMATS[tool_format])
    parser.push(start)
    assert all([delta.arguments for delta in parser.push("word ")[2]] == ["word "] for _ in range(1000))


def test_text_is_sent_as_soon_as_it_is_known():
    parser = ReplyParser(ReplyFormat("opened"))
    deltas = [parser.push(text)[:2] for text in ["a <", "b\n", "</think>", "\nc "]]
    assert deltas == [("a", ""), (" <b", ""), ("", ""), ("", "c ")]


@pytest.mark.parametrize(
    ("format", "reply", "expected"),
    [
        ("auto", "Question: a</think>Yes.\nQuestion: b", ("Question: a", "Yes.\n", [], "Question:")),
        ("none", "Question:</think>A Question: b", ("", "<think>\nQuestion:</think>A ", [], "Question:")),
        ("auto", "Quest</think>ion: Quest", ("Quest", "ion: Quest", [], None)),
        ("auto", f"</think>A Question: {LS}", ("", "A ", [], "Question:")),
        ("auto", f"</think>Quest{LS}ion:", ("", "Question:", ['{"command":"ls"}'], None)),
        ("auto", xml_call("run", command="Question:"), ("", "", ['{"command":"Question:"}'], None)),
    ],
)
def test_stop_strings_apply_only_to_the_answer(format, reply, expected):
    for chunks in [reply], reply:
        parser = ReplyParser(turn_of("qwen_xml", tools=TOOLS, reasoning_format=format).reply_format, stop=["Question:"])
        reasoning, text, _ = zip(*map(parser.push, chunks), parser.push("", last=True), strict=True)
        calls = [call.arguments for call in parser.log.calls]
        assert ("".join(reasoning), "".join(text), calls, parser.stopped_by) == expected
