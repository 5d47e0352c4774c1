"""GrammarCompiler: what they let a model write, judged by jsonschema and by Python's regular expressions."""

import itertools
import json
import re
import socket

import jsonschema
import pytest

from jinfer.errors import RequestError
from jinfer.text.chat import Constraint
from jinfer.text.turn import make_grammar
from tests.text.replies import (
    HI,
    POINT,
    SCHEMAS,
    TEMPLATES,
    TOOLS,
    allowed,
    compiler_for,
    follows,
    read,
    sample_reply,
    tool,
    turn_of,
)
from tests.text.test_parser import LS, MENTION, UNTAGGED, xml_call

NO_THINKING = {"reasoning": False}
OPENINGS = {
    "qwen_xml": "a</think>b<tool_call",
    "hermes": "a<tool_call",
    "smollm": "<tool_call",
    "llama": '{"name": "mix',
}


def named(name):
    return {"type": "function", "function": {"name": name}}


def written(tool_format, name, arguments):
    call = json.dumps({"name": name, "parameters" if tool_format == "llama" else "arguments": arguments})
    texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in arguments.items()}
    return {
        "qwen_xml": "</think>\n\n" + xml_call(name, **texts),
        "hermes": f"<tool_call>\n{call}\n</tool_call>",
        "smollm": f"<tool_call>[{call}]</tool_call>",
        "llama": call,
    }[tool_format]


@pytest.mark.slow
@pytest.mark.parametrize("tool_format", TEMPLATES)
@pytest.mark.parametrize("choice", ["auto", "required", named("mix")], ids=["auto", "required", "named"])
def test_whatever_a_random_model_calls_is_valid(tool_format, choice):
    turn = turn_of(tool_format, tools=TOOLS, tool_choice=choice)
    names = []
    for seed in range(10):
        last = '"' if tool_format == "llama" else ">"
        start = OPENINGS[tool_format] + last if choice == "auto" else ""
        _, text, calls = read(turn.reply_format, sample_reply(tool_format, turn, seed, start))
        for name, arguments in calls:
            jsonschema.validate(arguments, SCHEMAS[name])
        assert choice == "auto" or (calls and not text)
        names += [name for name, _ in calls]
    assert names == ["mix"] * 10 if isinstance(choice, dict) else names


@pytest.mark.parametrize("tool_format", TEMPLATES)
def test_arguments_come_in_any_order_once_each_and_typed(tool_format):
    good = {"code": "007", "on": True, "path": [{"x": 1}]}
    for order in itertools.permutations(good):
        assert follows(tool_format, written(tool_format, "mix", {key: good[key] for key in order}), tools=TOOLS)
    for bad in [{"code": "a"}, good | {"on": 1}, good | {"other": 1}, good | {"short": "abca"}, good | {"mode": 1.5}]:
        assert not follows(tool_format, written(tool_format, "mix", bad), tools=TOOLS)
    assert not follows(
        tool_format, written(tool_format, "mix", good | {"note": "a"}).replace("note", "code"), tools=TOOLS
    )
    assert follows(tool_format, written(tool_format, "open", {"known": True, "other": 1}), tools=TOOLS)
    assert not follows(tool_format, written(tool_format, "open", {"other": "a"}), tools=TOOLS)
    assert follows(tool_format, written(tool_format, "invented", {}), tools=TOOLS) == (
        tool_format == "llama"
    )  # where it is plain text


@pytest.mark.parametrize(
    ("text", "fields", "expected"),
    [
        (f"{MENTION}</think>No call.", {}, True),
        (f"Hm.\n{LS}", {}, True),
        ("Hm.\n" + xml_call("run"), {}, False),
        (xml_call("mix", code="<a>\n</function>\n</parameter>\nb", on="True", note=None), {}, True),
        (xml_call("run", command="ls", timeout=1).replace("</parameter>\n", "", 1), {}, True),
        (LS.replace("</parameter>\n", ""), {}, True),
        (LS.replace("\n</tool_call>", ""), {}, False),
        (f"{LS}\n{LS}", {}, True),
        (f"</think>So:\n{UNTAGGED}\n{UNTAGGED}", {}, True),
        ("</think>So:\n<function=run>\n</function>\n</tool_call>", {}, False),
        ("</think>```\n<function=run>\n</function>\n```", {}, True),
        (f"{LS}\n{LS}", {"parallel_tool_calls": False}, False),
        ("Hm.", {"tool_choice": "required"}, False),
        ("</think>No.", {"tool_choice": "required"}, False),
        (f"</think>{LS}", {"tool_choice": named("now")}, False),
        *(
            (f"</think>{call}", {"tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}}, call != LS)
            for allowed in [{"mode": "auto", "tools": [named("now"), named("mix")]}]
            for call in (LS, xml_call("now"), "No.")
        ),
        *((text, {"constraint": Constraint(POINT)}, True) for text in (LS, f"</think>\n\n{LS}", '</think>\n\n{"x":1}')),
        ("</think>No.", {"constraint": Constraint(POINT)}, False),
    ],
)
def test_choices(text, fields, expected):
    assert follows("qwen_xml", text, tools=TOOLS, **fields) == expected


def test_an_empty_list_of_calls_is_allowed_only_where_nothing_is_due():
    for fields in {}, {"tool_choice": "required"}, {"constraint": Constraint(POINT)}:
        assert follows("smollm", "<tool_call>[]</tool_call>", tools=TOOLS, **fields) == (not fields)


def test_free_text_costs_no_mask_and_no_token_overruns_a_tag():
    vocabulary = compiler_for("smollm").vocabulary
    assert make_grammar(turn_of("smollm", tools=TOOLS, tool_choice="none"), compiler_for("smollm")) is None
    grammar = make_grammar(turn_of("smollm", tools=TOOLS), compiler_for("smollm"))
    for token in vocabulary(b"Some \xff text <tool_call"):
        assert grammar.allowed() == [None]
        grammar.accept(token)
    mask = allowed(grammar, vocabulary.size)
    assert [mask[vocabulary.tokens.index(piece)] for piece in (b">[", b">x", b"s", b">")] == [True, False, True, True]


def test_many_arguments_and_combined_schemas():
    keys = [f"k{index}" for index in range(70)]
    either = {"anyOf": [{"properties": {key: {"type": "integer"}}, "required": [key]} for key in "ab"]}
    tools = [tool("wide", keys[-1:], **{key: {"type": "integer"} for key in keys}), tool("either", extra=either)]
    for tool_format in ("qwen_xml", "hermes"):
        assert follows(tool_format, written(tool_format, "wide", {"k3": 1, "k68": 1, "k69": 2}), tools=tools)
        assert not follows(tool_format, written(tool_format, "wide", {"k3": 1}), tools=tools)
        assert follows(tool_format, written(tool_format, "either", {"b": 1}), tools=tools)


@pytest.mark.parametrize("tool_format", ["qwen_xml", "hermes"])
def test_what_cannot_be_enforced_loosens_only_its_own_argument(tool_format):
    tools = [tool("f", ["n"], mail={"type": "string", "pattern": r"^(?!\.)"}, n={"type": "integer"}, x={"$ref": "#/x"})]
    assert follows(tool_format, written(tool_format, "f", {"mail": "a", "n": 1, "x": 2}), tools=tools)
    assert not follows(tool_format, written(tool_format, "f", {"mail": "a", "n": "b"}), tools=tools)
    tools[0]["function"]["strict"] = True
    with pytest.raises(RequestError, match=r"strict tool 'f'.*look-around"):
        follows(tool_format, "", tools=tools)


@pytest.mark.parametrize(
    ("tool_format", "fields"), [("qwen_xml", {}), ("qwen_xml", NO_THINKING), ("hermes", {}), ("smollm", {})]
)
def test_a_schema_binds_after_thinking(tool_format, fields):
    turn = turn_of(tool_format, constraint=Constraint(SCHEMAS["mix"]), **fields)
    replies = [
        read(turn.reply_format, sample_reply(tool_format, turn, seed, "<think>Hm" * (seed % 2))) for seed in range(6)
    ]
    for _, text, _ in replies:
        jsonschema.validate(json.loads(text), SCHEMAS["mix"])
    assert any(reasoning for reasoning, _, _ in replies) == (tool_format != "smollm" and not fields)


def test_a_schema_goes_on_from_a_final_assistant_message():
    def following(begun, text):
        return follows(
            "hermes", text, messages=[*HI, {"role": "assistant", "content": begun}], constraint=Constraint(POINT)
        )

    assert following('{"x":', "1}") and not following('{"x":', '{"x":1}')
    with pytest.raises(RequestError, match="does not fit"):
        following("Well", "")


@pytest.mark.parametrize(
    ("tool_format", "budget", "wish", "thoughts"),
    [
        ("qwen_xml", 3, "abcdef", "abc"),
        ("qwen_xml", 0, "a", ""),
        ("hermes", 2, "<think>abc", "ab"),
        ("qwen_xml", 2, "a日b", "a日"),
    ],
)
def test_the_budget_closes_the_thinking(tool_format, budget, wish, thoughts):
    turn = turn_of(
        tool_format, reasoning_budget=budget, reasoning_budget_message=" Enough.", constraint=Constraint(POINT)
    )
    reasoning, text, _ = read(turn.reply_format, sample_reply(tool_format, turn, 0, wish))
    assert reasoning == f"{thoughts} Enough.".strip()
    jsonschema.validate(json.loads(text), POINT)


@pytest.mark.parametrize(
    ("grammar", "pattern"),
    [
        ('root ::= word "ab"\nword ::= [a-b]+', "[ab]+ab"),
        ('\ufeff# note\r\nroot ::= ( "a" |\r\n  "\\u00e9" | ) . # "b"\r\n', "(?s)[aé]?."),
        ('# note\rroot ::= "a" # more\r  "b"\r', "ab"),
        (r'root ::= [^\]a-b\n]{1,2} | "\x5d"{ 3 } | [-\n]', r"[^]ab\n]{1,2}|]{3}|\n"),
        ('root ::= word "ab"? "b" | "]" root\nword ::= [a-b]*', "]*[ab]*b"),
        ('root ::= "a" root "b" | my-Rule\nmy-Rule ::= "]"?', "]?|a]?b"),
    ],
)
def test_gbnf(grammar, pattern):
    matcher = compiler_for("smollm").answer(Constraint(grammar=grammar), after_thinking=False)
    for text in ("".join(letters) for size in range(4) for letters in itertools.product("ab]é\n", repeat=size)):
        trial = matcher.deep_copy()
        matches = trial.consume_tokens(compiler_for("smollm").vocabulary(text.encode())) and trial.is_accepting()
        assert matches == bool(re.fullmatch(pattern, text)), text


def nested(depth, inner=None):
    return {"items": nested(depth - 1, inner)} if depth else inner or {}


def chain(count, depth=0):
    links = {str(n): nested(depth, {"$ref": f"#/$defs/{n + 1}"}) for n in range(count)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(count): {}}}


@pytest.mark.parametrize(
    ("constraint", "cause"),
    [
        (Constraint({"type": "text"}), "Invalid type: text"),
        (Constraint({"uniqueItems": True}), "uniqueItems"),
        (Constraint({"$ref": "#/missing"}), "does not exist"),
        (Constraint({"const": float("nan")}), "is not JSON"),
        (Constraint({"const": {1}}), "is not JSON"),
        (Constraint(nested(100)), "limit of 100 levels"),
        (Constraint(chain(6000)), "limit of 16,384"),
        (Constraint({"description": "a" * 2**21}), "limit of 2,097,152"),
        (Constraint(grammar='a ::= "a"'), "no rule 'root'"),
        (Constraint(grammar="root ::= a"), "no rule 'a'"),
        (Constraint(grammar='start: %json {"type": "object"}'), "not GBNF at line 1"),
        (Constraint(grammar='root ::= "a"\nb ::= "b'), "not GBNF at line 2"),
        (Constraint(grammar='root ::= ("a"'), "bracket"),
        (Constraint(grammar=r'root ::= "\q"'), "unknown character"),
        (Constraint(grammar="root ::= [z-a]"), "cannot be enforced"),
        (Constraint(grammar="root ::= " + "(" * 25 + ")" * 25), "limit of 24 levels"),
        (Constraint(grammar="root ::= " + '"a"?' * 2**14), "limit of 16,384"),
        (Constraint(grammar="#" * (2**20 + 1)), "limit of 1,048,576"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_constraint_is_refused_in_one_line(constraint, cause):
    with pytest.raises(RequestError, match=rf"\A.*{cause}.*\Z"):
        follows("hermes", "", constraint=constraint)


def rules(count, body):
    lines = (f"r{n} ::= " + body.replace("next", f"r{n + 1}") for n in range(count))
    return Constraint(grammar="\n".join(["root ::= r0", *lines, f'r{count} ::= "1"']))


@pytest.mark.slow
@pytest.mark.parametrize(
    "constraint",
    [
        Constraint(nested(99)),
        Constraint(chain(5400)),
        Constraint(chain(60, depth=96)),
        rules(8000, '"1" | "a" next'),
        rules(640, '"1" | ' + '("a"' * 24 + "next" + ")" * 24),
        rules(60, '"1" | next next'),
    ],
)
def test_constraints_just_within_the_limits_work(constraint):
    assert follows("smollm", "1", constraint=constraint)


def test_a_reference_neither_fetches_nor_reads(tmp_path):
    path = tmp_path / "schema.json"
    path.write_text('{"const": 1}')
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for reference in path.as_uri(), f"http://127.0.0.1:{listener.getsockname()[1]}/schema.json":
            for keyword in "$ref", "$schema":
                with pytest.raises(RequestError, match="does not fetch"):
                    follows("hermes", "1", constraint=Constraint({keyword: reference}))
            assert follows("hermes", written("hermes", "f", {"a": 2}), tools=[tool("f", a={"$ref": reference})])
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
