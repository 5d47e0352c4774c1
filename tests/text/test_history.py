"""Whatever order a history has, the prompt is right and its start stays as it was."""

import itertools

import pytest

from jinfer.text.messages.history import NO_RESULT
from jinfer.text.messages.normalize import IMAGE, image_parts, normalize
from jinfer.text.templates.template import CHATML
from tests.text.replies import HI, TOOLS, turn_of

QWEN35 = "Qwen3.5-4B"
QWEN38 = "unsloth-Qwen3.8"
MINISTRAL = "mistralai-Ministral-3-14B-Reasoning-2512"
PUBLISHED = [
    *(QWEN35, QWEN38, MINISTRAL, "Qwen-Qwen3-0.6B", "Qwen-Qwen2.5-7B-Instruct", "Qwen3-Coder", None),
    *("meta-llama-Llama-3.1-8B-Instruct", "HuggingFaceTB-SmolLM3-3B", "openai-gpt-oss-120b"),
]


@pytest.fixture
def published(shared_data):
    return lambda name: (shared_data / "templates" / f"{name}.jinja").read_text() if name else CHATML


def said(role, content):
    return {"role": role, "content": content}


def calling(*ids):
    calls = [{"id": id, "type": "function", "function": {"name": "now", "arguments": "{}"}} for id in ids]
    return {"role": "assistant", "reasoning_content": "Hm", "tool_calls": calls}


def result(id, content):
    return {"role": "tool", "tool_call_id": id, "content": content}


@pytest.mark.parametrize("order", list(itertools.permutations("abc")))
def test_results_take_the_order_of_their_calls(order):
    history = [*HI, calling("a", "b", "c"), *(result(id, [{"text": id}]) for id in order)]
    assert [message["content"] for message in normalize(history)[2:]] == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("calls", "later", "expected"),
    [
        ("ab", [result("b", "2")], [NO_RESULT, "2"]),
        ("ab", [result("a", "1")], ["1"]),
        ("ab", [result("y", "1"), result("x", "2")], ["1", "2"]),
        ("ab", [result("b", "2"), said("tool", "1")], ["1", "2"]),
        ("aba", [result("b", "2"), result("a", "1"), result("a", "3")], ["1", "2", "3"]),
        ("ab", [result("b", "2"), said("developer", "3"), result("a", "1")], ["1", "2", "3"]),
        ("a", [result("a", "1"), calling("b", "a"), result("a", "3"), result("b", "2")], ["1", "", "2", "3"]),
    ],
)
def test_missing_unknown_and_repeated_ids(calls, later, expected):
    assert [message["content"] for message in normalize([*HI, calling(*calls), *later])[2:]] == expected


def test_images_move_with_their_results():
    results = [result(id, [{"type": "image", "image": id}]) for id in "ba"]
    assert [part["image"] for part in image_parts([*HI, calling("a", "b"), *results])] == ["a", "b"]


@pytest.mark.parametrize(
    "thinking",
    [
        {"reasoning": "Hm"},
        {"reasoning_content": "", "reasoning": "Hm"},
        {"reasoning_content": "Hm", "reasoning": "Other"},
        {"thinking": "Hm"},
        {"content": [{"type": "thinking", "thinking": "Hm"}, {"type": "text", "text": "Hello"}]},
        {"reasoning_details": [{"type": "reasoning.text", "text": "Hm"}, {"type": "reasoning.encrypted", "data": "a"}]},
    ],
)
def test_thinking_has_several_names(published, thinking):
    prompt = turn_of(published(QWEN38), [*HI, said("assistant", "Hello") | thinking, *HI]).prompt
    assert "<think>\nHm\n</think>\n\nHello" in prompt


@pytest.mark.parametrize("name", PUBLISHED)
@pytest.mark.parametrize("role", ["system", "developer"])
def test_a_late_system_message_only_adds_to_a_tool_loop(published, name, role):
    history = [said("system", "Rules"), *HI, calling("a"), result("a", "Done")]
    before = turn_of(published(name), history, tools=TOOLS).prompt
    after = turn_of(published(name), [*history, said(role, "Plan mode")], tools=TOOLS).prompt
    shared = before.rpartition("Done")[0] + "Done"
    assert after.startswith(shared)
    assert "Plan mode" in after.removeprefix(shared)


IMAGE_PART = {"type": "image_url", "image_url": {"url": "data:,"}}
REMINDER = "<system-reminder>\nKeep a list.\n</system-reminder>\n"


@pytest.mark.parametrize("name", [QWEN35, QWEN38])
@pytest.mark.parametrize(
    ("inserted", "expected"),
    [
        ([said("user", [IMAGE_PART])], IMAGE),
        ([said("user", [{"type": "text", "text": "Attached media from tool result:"}, IMAGE_PART])], IMAGE),
        ([said("user", REMINDER * 2)], "Keep a list."),
        ([said("system", "Plan mode"), said("user", [IMAGE_PART])], IMAGE),
    ],
    ids=["image", "captioned image", "reminder", "system and image"],
)
def test_what_an_agent_inserts_after_a_result_only_adds_to_a_tool_loop(published, name, inserted, expected):
    history = [*HI, calling("a"), result("a", "Done")]
    shared = turn_of(published(name), history, tools=TOOLS).prompt.rpartition("Done")[0]
    after = turn_of(published(name), [*history, *inserted], tools=TOOLS).prompt
    assert after.startswith(shared)
    assert expected in after.removeprefix(shared)


@pytest.mark.parametrize(
    "content", ["Stop", [IMAGE_PART, {"text": "Stop"}], f"{REMINDER}Stop", f"{REMINDER}Stop{REMINDER}"]
)
def test_the_users_own_words_never_become_a_tools_result(published, content):
    prompt = turn_of(published(QWEN35), [*HI, calling("a"), result("a", "Done"), said("user", content)]).prompt
    assert "Stop" in prompt.rpartition("</tool_response><|im_end|>\n<|im_start|>user\n")[2]
    assert "Done\n</tool_response>" in prompt


@pytest.mark.parametrize(("name", "role"), [(None, "system"), ("Qwen-Qwen3-0.6B", "system"), (QWEN38, "user")])
def test_a_late_system_message_keeps_its_role_where_the_template_takes_it(published, name, role):
    prompt = turn_of(published(name), [*HI, said("assistant", "Hello"), said("system", "Plan mode"), *HI]).prompt
    assert f"Hello<|im_end|>\n<|im_start|>{role}\nPlan mode<|im_end|>\n<|im_start|>user\nHi" in prompt


@pytest.mark.parametrize("name", PUBLISHED)
@pytest.mark.parametrize(
    "history",
    [
        [said("system", "Alpha"), calling("a"), result("a", "Beta")],
        [said("system", "Alpha"), said("system", "Beta")],
        [said("assistant", "Alpha"), said("user", "Beta")],
        [result("a", "Alpha"), said("user", "Beta")],
        [said("user", "Alpha"), said("assistant", ""), said("user", "Beta")],
        [*HI, calling("a"), result("a", "Alpha"), said("user", "Beta")],
    ],
)
def test_a_compacted_or_untidy_history_is_rendered(published, name, history):
    prompt = turn_of(published(name), history).prompt
    assert "Alpha" in prompt and "Beta" in prompt


def test_a_template_without_a_system_role_gets_its_text_from_the_user():
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
    prompt = turn_of(refusal + CHATML, [said("system", "Rules"), *HI]).prompt
    assert prompt.startswith("<|im_start|>user\nRules\n\nHi<|im_end|>")
