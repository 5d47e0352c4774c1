"""The real coding agent against a real model. It runs only on request, as docs/contributing/testing.md describes."""

import dataclasses
import json
import os
import socket
import subprocess

import pytest

from jinfer.loading import start_engine
from jinfer.options.drafts import DraftOptions
from jinfer.options.engine import EngineOptions
from jinfer.options.model import ModelOptions
from tests.serving.http.support import running

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not os.environ.get("JINFER_OPENCODE"), reason="JINFER_OPENCODE does not name opencode"),
]


def opencode(url, folder, *arguments):
    provider = {"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": f"{url}/v1"}, "models": {"local": {}}}
    config = {"provider": {"jinfer": provider}, "model": "jinfer/local"}
    off = "AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD"
    variables = {"PATH": os.environ["PATH"], "HOME": str(folder.parent), "OPENCODE_CONFIG_CONTENT": json.dumps(config)}
    done = subprocess.run(
        [os.environ["JINFER_OPENCODE"], "run", "--format", "json", *arguments],
        env=variables | {f"OPENCODE_DISABLE_{name}": "1" for name in off},
        cwd=folder,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stderr.decode()
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_opencode_runs_a_tool_and_its_next_turns_hit_the_cache(smollm, tmp_path, monkeypatch):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this where only loopback exists"
    model = ModelOptions(model=str(smollm("q8_0")), threads=1, override_kv=(("llama.context_length", 16384),))
    engine = start_engine(model, EngineOptions(ctx_size=16384), DraftOptions())
    project = tmp_path / "project"
    project.mkdir()
    turns = []

    with running(engine) as server:
        server.load()
        plain = server.service.input_processor.choices

        def steered(chat, samplings):
            """So small a model must be made to call once, and to keep the arguments short."""
            calling = bool(chat.tools) and not turns
            choice = {"type": "function", "function": {"name": "todowrite"}} if calling else "none"
            short = dataclasses.replace(
                samplings[0], temperature=0, max_tokens=200 if calling else 8, logit_bias=biases * calling
            )
            (output,) = plain(dataclasses.replace(chat, tool_choice=choice, parallel_tool_calls=False), [short])
            turns.extend([(chat, output)] if chat.tools else [])
            return [output]

        biases = tuple((token, 8.0) for mark in '"]}' for token in engine.model.tokenizer.encode(mark))
        monkeypatch.setattr(server.service.input_processor, "choices", steered)
        events = opencode(server.url, project, "Note that the tests must be fixed.")
        opencode(server.url, project, "--continue", "Thanks.")
    engine.close()

    (used,) = (event["part"] for event in events if event["type"] == "tool_use")
    assert (used["tool"], used["state"]["status"]) == ("todowrite", "completed")
    (_, first), (after_tool, second), (_, third) = turns
    (call,) = first.reply.tool_calls
    assert used["state"]["input"] == json.loads(call.arguments)
    assert (after_tool.messages[-1]["role"], after_tool.messages[-1]["tool_call_id"]) == ("tool", call.id)
    print(*(output.reply.usage for _, output in turns), call, sep="\n")
    assert second.reply.usage.cached_tokens > first.reply.usage.prompt_tokens - 64 > 4000
    assert third.reply.usage.cached_tokens > second.reply.usage.prompt_tokens - 64
