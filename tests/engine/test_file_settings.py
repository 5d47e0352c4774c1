"""A file's second template and its suppressed tokens, which llama-server obeys too."""

import json

import pytest

import jinfer
from jinfer.text.chat import Chat
from jinfer.text.templates.template import CHATML
from tests.edit import edited

HI = [{"role": "user", "content": "Hi"}]
FUNCTION = {"name": "f", "description": "A tool", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": FUNCTION}]
TOOL_USE = "{{ tools[0].function.description + ': use <tool_call>' }}" + CHATML


@pytest.fixture(scope="module")
def model(tiny_file, tmp_path_factory):
    keys = {
        "tokenizer.chat_template": CHATML,
        "tokenizer.chat_template.tool_use": TOOL_USE,
        "tokenizer.ggml.suppress_tokens": [5, 10**6],
    }
    path = edited(tiny_file("qwen3", "q8_0"), tmp_path_factory.mktemp("settings") / "model.gguf", keys)
    with jinfer.LLM(path, threads=1, spec_type="none") as llm:
        yield llm


def test_suppressed_tokens_are_never_sampled(model):
    for temperature in (0, 1):
        reply = model.generate("a", max_tokens=3, temperature=temperature, logit_bias={5: 1000, 65: 500})
        assert list(reply.token_ids) == [65] * 3


def test_tools_bring_the_tool_use_template_and_its_tool_format(model):
    render = model._input_processor.render
    assert render(Chat(HI, TOOLS)) == "A tool: use <tool_call>" + render(Chat(HI))
    reply = model.chat(HI, tools=TOOLS, tool_choice="required", parallel_tool_calls=False, max_tokens=200, seed=0)
    assert [(call.name, json.loads(call.arguments)) for call in reply.tool_calls] == [("f", {})]
    assert "[" not in model.detokenize(reply.token_ids)


def test_tools_that_it_fails_on_go_to_the_other_template(model):
    undescribed = [{"type": "function", "function": {"name": "lookup"}}]
    prompt = model._input_processor.render(Chat(HI, undescribed))
    assert prompt.startswith("<|im_start|>system") and "lookup" in prompt
