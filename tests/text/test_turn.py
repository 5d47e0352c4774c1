"""From a request to its prompt."""

import json
from datetime import date

import pytest

from jinfer.errors import RequestError
from jinfer.text.turn import make_grammar
from tests.text.replies import HI, TOOLS, compiler_for, follows, read, tool, turn_of

PUBLISHED = {
    "Qwen3.5-4B": "qwen_xml",
    "Qwen-Qwen2.5-7B-Instruct": "hermes",
    "Qwen-Qwen3-0.6B": "hermes",
    "meta-llama-Llama-3.1-8B-Instruct": "llama",
    None: "smollm",
}
VARIABLES = "{{ enable_thinking }},{{ reasoning_effort }},{{ preserve_thinking }},{{ other }}"


@pytest.fixture
def published(shared_data):
    return lambda name: (shared_data / "templates" / f"{name}.jinja").read_text() if name else "smollm"


def calling(*calls):
    listed = [{"function": {"name": name, "arguments": json.dumps(arguments)}} for name, arguments in calls]
    return {"role": "assistant", "content": None, "tool_calls": listed}


@pytest.mark.parametrize(("name", "tool_format"), PUBLISHED.items())
def test_what_a_published_template_writes_is_allowed_and_read_back(published, name, tool_format):
    call = "mix", {"path": [{"x": 1}], "on": True, "code": "  007 && <b>\n", "note": None, "size": 8}
    turn = turn_of(published(name), tools=TOOLS)
    whole = turn_of(published(name), [*HI, calling(call)], tools=TOOLS, add_generation_prompt=False).prompt
    assert whole.startswith(turn.prompt) and '"name": "mix"' in turn.prompt
    reply = whole.removeprefix(turn.prompt).rpartition("<|")[0]
    assert read(turn.reply_format, reply) == ("", "", [call])
    assert follows(tool_format, reply, tools=TOOLS, tool_choice="required")


@pytest.mark.parametrize("name", PUBLISHED)
def test_parallel_calls_and_their_results_reach_the_prompt(published, name):
    results = [{"role": "tool", "content": word} for word in ("Gamma", "Delta")]
    history = [*HI, calling(("invalid", {"a": "Alpha"}), ("run", {"command": "Beta"})), *results]
    for tools in (TOOLS, None):
        prompt = turn_of(published(name), history, tools=tools).prompt
        assert all(word in prompt for word in ("Alpha", "Beta", "Gamma", "Delta"))


def test_tool_choice_leaves_the_prompt_and_so_the_cache_alone():
    assert len({turn_of("smollm", tools=TOOLS, tool_choice=each).prompt for each in ("auto", "none", "required")}) == 1


@pytest.mark.parametrize(
    ("options", "fields", "expected"),
    [
        ({}, {}, "True,,True,"),
        ({"reasoning": "off", "reasoning_preserve": False}, {}, "False,,False,"),
        ({"reasoning": "off"}, {"chat_template_kwargs": {"enable_thinking": True}}, "True,,True,"),
        ({"reasoning_effort": "none"}, {}, "False,,True,"),
        ({"reasoning_effort": "none"}, {"reasoning_effort": "low"}, "True,low,True,"),
        ({"reasoning_effort": "none"}, {"reasoning": True}, "True,,True,"),
        ({"reasoning_effort": "default"}, {}, "True,,True,"),
        ({"reasoning_effort": "low"}, {"reasoning_effort": "default"}, "True,,True,"),
        ({}, {"chat_template_kwargs": {"preserve_reasoning": False}}, "True,,False,"),
        ({"reasoning": "on"}, {"reasoning_effort": "none"}, "False,,True,"),
        (
            {"chat_template_kwargs": {"other": 1, "reasoning_effort": "low"}},
            {"chat_template_kwargs": {"other": 2, "preserve_thinking": False, "self": 0, "enable_thinking": None}},
            "True,low,False,2",
        ),
    ],
)
def test_the_request_wins_over_the_flags(options, fields, expected):
    assert turn_of(VARIABLES, options=options, **fields).prompt == expected


def test_templates_get_the_variables_of_llama_server(published):
    assert turn_of(published("Qwen-QwQ-32B")).prompt.endswith("assistant\n<think>\n")
    days = [date.today()]
    prompt = turn_of(published("meta-llama-Llama-3.3-70B-Instruct")).prompt
    days.append(date.today())
    assert any(f"Today Date: {day:%d %b %Y}\n" in prompt for day in days)
    history = [*HI, {"role": "assistant", "content": "Hello", "reasoning_content": "Alpha"}, *HI]
    assert "Alpha" in turn_of(published("GLM-4.7-Flash"), history).prompt
    assert "Alpha" not in turn_of(published("GLM-4.7-Flash"), history, {"reasoning_preserve": False}).prompt


@pytest.mark.parametrize(
    ("effort", "level"), [("minimal", "low"), ("Medium", "medium"), ("max", "xhigh"), ("default", "xhigh")]
)
def test_an_effort_becomes_the_templates_nearest(published, effort, level):
    source = published("unsloth-Qwen3.8")
    expected = turn_of(source, reasoning_effort=level).prompt
    assert turn_of(source, reasoning_effort=effort).prompt == expected
    assert turn_of(source, options={"reasoning_effort": effort}).prompt == expected


@pytest.mark.parametrize(
    ("name", "message", "ending", "start"),
    [
        ("Qwen3.5-4B", {"content": "It is "}, "<think>\n\n</think>\n\nIt is ", "answer"),
        ("Qwen3.5-4B", {"content": "It", "reasoning_content": "Hm"}, "<think>\nHm\n</think>\n\nIt", "answer"),
        ("Qwen3.5-4B", {"reasoning_content": "Hm, "}, "<think>\nHm, ", "thinking"),
        ("Qwen3.5-4B", {"content": "<think>Hm"}, "<think>\nHm", "thinking"),
        ("Qwen3.5-4B", {"content": ""}, "<think>\n", "opened"),
        ("Qwen-Qwen3-0.6B", {"content": "<think>\nHm\n</think>\n\nIt"}, "<think>\nHm\n</think>\n\nIt", "answer"),
        (None, {"content": "It"}, "It", "answer"),
    ],
)
def test_a_final_assistant_message_is_continued(published, name, message, ending, start):
    messages = [*HI, {"role": "assistant"} | message]
    turn = turn_of(published(name), messages)
    assert (turn.prompt.endswith("Hi<|im_end|>\n<|im_start|>assistant\n" + ending), turn.reply_format.start) == (
        True,
        start,
    )
    assert turn_of(published(name), messages, continue_final_message=False).prompt.count("assistant") == 2


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tools": "run"}, "tools must be a list"),
        ({"tools": [{"type": "web_search"}]}, r"tools\[0\] must be"),
        ({"tools": [tool("a b")]}, "needs a name"),
        ({"tools": [tool("a"), tool("a")]}, "two tools are named 'a'"),
        ({"tools": [{"function": {"name": "a", "parameters": []}}]}, "must be a JSON schema"),
        ({"tools": [tool("a")] * 1025}, "limit of 1,024"),
        ({"tools": [tool("a", extra={"$ref": "#"})]}, "refers to itself"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice must be"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": [1]}}}, "not among the tools"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"parallel_tool_calls": "no"}, "true or false"),
        ({"continue_final_message": True}, "needs a final assistant message"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "cannot both be true"),
        ({"chat_template_kwargs": {"enable_thinking": "false"}}, "enable_thinking as true or false"),
        ({"reasoning_format": "xml"}, "reasoning_format must be one of"),
        ({"reasoning_budget": -2}, "reasoning_budget must be"),
        ({"messages": [*HI, {"role": "assistant", "tool_calls": [{"id": "1"}]}]}, r"tool_calls\[0\] must be"),
    ],
)
def test_bad_requests_are_named(fields, cause):
    with pytest.raises(RequestError, match=cause):
        make_grammar(turn_of("hermes", **fields), compiler_for("hermes"))
