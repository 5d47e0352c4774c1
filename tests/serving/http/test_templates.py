import pytest

from tests.serving.http.support import HI, tool

EDIT = tool("edit", path={"type": "string"})


def prompt_of(server, engine, path, **body):
    response = server.post(path, **body)
    assert response.status_code == 200, response.text
    return server.engine.model.tokenizer.decode(engine.requests[-1].prompt, special=True)


def calling(arguments):
    calls = [{"id": "c1", "type": "function", "function": {"name": "edit", "arguments": arguments}}]
    return {"role": "assistant", "content": "Ok", "reasoning_content": "Hm", "tool_calls": calls}


@pytest.mark.parametrize(
    "name", ["Qwen3.5-4B", "Qwen-Qwen3-0.6B", "Qwen-Qwen2.5-7B-Instruct", "meta-llama-Llama-3.1-8B-Instruct"]
)
def test_awkward_histories_reach_the_prompt(server, shared_data, name):
    engine = server.script("", chat_template_file=shared_data / "templates" / f"{name}.jinja")
    turns = {"system": "ONE", "developer": "TWO", "user": "THREE"}
    messages = [{"role": role, "content": text} for role, text in turns.items()] + [calling('{"FOUR')]
    messages += [{"role": "tool", "tool_call_id": "c1", "content": "FIVE"}, {"role": "system", "content": "SIX"}]
    prompt = prompt_of(server, engine, "/v1/chat/completions", messages=messages, tools=[EDIT])
    assert all(word in prompt for word in ("ONE", "TWO", "THREE", "FOUR", "FIVE", "SIX"))


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("{{ turn.content }}", "a\nb|cd|e|"),
        ("{{ turn.content if turn.content is string else turn.content | join(attribute='text') }}", "ab|cd|e|"),
    ],
)
def test_text_parts_are_lines_unless_the_template_joins_them(server, content, expected):
    engine = server.script("", chat_template="{% for turn in messages %}" + content + "|{% endfor %}")
    turns = [("user", "ab"), ("assistant", "cd"), ("user", "e")]
    messages = [{"role": role, "content": [{"type": "text", "text": c} for c in text]} for role, text in turns]
    assert prompt_of(server, engine, "/v1/chat/completions", messages=messages) == expected
    assert prompt_of(server, engine, "/v1/messages", messages=messages) == expected
    assert prompt_of(server, engine, "/v1/responses", input=messages) == expected


def test_an_effort_is_mapped_or_refused(server, tmp_path):
    path = tmp_path / "effort.jinja"
    path.write_text(
        "{{ reasoning_effort if reasoning_effort in ('low', 'xhigh') else raise_exception('unknown effort') }}"
    )
    engine = server.script("", chat_template_file=path)
    assert prompt_of(server, engine, "/v1/chat/completions", messages=HI, reasoning_effort="high") == "xhigh"
    assert prompt_of(server, engine, "/v1/messages", messages=HI, output_config={"effort": "max"}) == "xhigh"
    assert prompt_of(server, engine, "/v1/responses", input="Hi", reasoning={"effort": "low"}) == "low"
    refused = server.post("/v1/chat/completions", messages=HI, reasoning_effort="utmost")
    assert refused.status_code == 400 and "unknown effort" in refused.text


def test_each_protocol_spells_the_same_conversation(server, thinking):
    engine = server.script("", **thinking)
    function = EDIT["function"]
    messages = [{"role": "system", "content": "Be brief"}, *HI, calling('{"path":"a"}')]
    messages += [{"role": "tool", "tool_call_id": "c1", "content": "Done"}, {"role": "user", "content": "Next"}]
    chat = {"messages": messages, "tools": [EDIT]}
    responses = {
        "instructions": "Be brief",
        "tools": [{"type": "function"} | function],
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]},
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Ok"}]},
            {"type": "function_call", "call_id": "c1", "name": "edit", "arguments": '{"path":"a"}'},
            {"type": "function_call_output", "call_id": "c1", "output": "Done"},
            {"role": "user", "content": "Next"},
        ],
    }
    said = [{"type": "thinking", "thinking": "Hm", "signature": ""}, {"type": "text", "text": "Ok"}]
    result = {"type": "tool_result", "tool_use_id": "c1", "content": [{"type": "text", "text": "Done"}]}
    anthropic = {
        "system": [{"type": "text", "text": "Be brief", "cache_control": {"type": "ephemeral"}}],
        "tools": [{"name": "edit", "description": "A tool", "input_schema": function["parameters"]}],
        "messages": [
            *HI,
            {
                "role": "assistant",
                "content": [*said, {"type": "tool_use", "id": "c1", "name": "edit", "input": {"path": "a"}}],
            },
            {"role": "user", "content": [result, {"type": "text", "text": "Next"}]},
        ],
    }
    prompt = server.post("/apply-template", **chat).json()["prompt"]
    assert all(part in prompt for part in ("Be brief", "<think>Hm", "<parameter=path>\na\n", "Done", '"A tool"'))
    for path, body in {"chat/completions": chat, "responses": responses, "messages": anthropic}.items():
        assert prompt_of(server, engine, f"/v1/{path}", **body) == prompt
    assert (
        len(engine.requests[-1].prompt)
        == server.post("/v1/chat/completions/input_tokens", **chat).json()["input_tokens"]
        == server.openai.responses.input_tokens.count(**responses).input_tokens
        == server.anthropic.messages.count_tokens(model="m", **anthropic).input_tokens
    )


def test_claude_codes_stamp_does_not_change_the_prompt(server):
    engine = server.script("")
    systems = (
        f"x-anthropic-billing-header: cc_version=2; cch={stamp};\nKeep cch=12345" for stamp in ("a5145", "0b1c2")
    )
    (prompt,) = {prompt_of(server, engine, "/v1/messages", messages=HI, system=system) for system in systems}
    assert "Keep cch=12345" in prompt


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/chat/completions", {"chat_template_kwargs": {"enable_thinking": False}}),
        ("/v1/chat/completions", {"reasoning_effort": "none"}),
        ("/v1/chat/completions", {"reasoning": False}),
        ("/v1/chat/completions", {"reasoning": {"enabled": False}}),
        ("/v1/chat/completions", {"reasoning": {"effort": "none"}}),
        ("/v1/messages", {"thinking": {"type": "disabled"}}),
    ],
)
def test_thinking_can_be_turned_off(server, thinking, path, fields):
    engine = server.script("", **thinking)
    assert prompt_of(server, engine, path, messages=HI).endswith("<think>\n")
    assert prompt_of(server, engine, path, messages=HI, **fields).endswith("</think>\n\n")


@pytest.mark.parametrize("route", ["chat", "messages"])
def test_a_final_assistant_message_is_continued_and_not_echoed(server, route):
    engine = server.script(" more")
    assert server.ask(route, messages=[*HI, {"role": "assistant", "content": "Some"}]).text == " more"
    assert server.engine.model.tokenizer.decode(engine.requests[-1].prompt).endswith("assistant\nSome")
