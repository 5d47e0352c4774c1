"""A server in this process, a stand-in for its engine, and one way to ask through each real client."""

import contextlib
import json
import time
import types
import warnings
from dataclasses import dataclass, field

import anthropic
import httpx
import openai

from jinfer.engine.request import PrefillEvent, TokenEvent
from jinfer.frontend.input_processor import InputProcessor
from jinfer.options.chat import ChatOptions
from jinfer.options.sampling import Sampling
from jinfer.options.server import ServerOptions
from jinfer.serving.http.sockets import address, listen
from jinfer.serving.launcher import run_servers
from jinfer.serving.service import Service
from tests import tiny

HI = [{"role": "user", "content": "Hi"}]
CHATS = "chat", "responses", "messages"
PATHS = "/v1/chat/completions", "/v1/responses", "/v1/messages", "/v1/completions", "/completion"
ROUTES = *CHATS, "completions", "native"


def until(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return result


def ending(process):
    """A server's exit status, and the rest of its log but for the requests' lines."""
    status = process.wait(60)
    return status, "".join(line for line in process.stderr if not line.startswith("request "))


def asking(path, text="a"):
    """The least body of a route."""
    if path.endswith(("chat/completions", "messages")):
        return {"messages": [{"role": "user", "content": text}]}
    return {"input" if path.endswith("responses") else "prompt": text}


def events(response):
    lines = (line.removeprefix("data: ") for line in response.text.split("\n") if line.startswith("data: "))
    return [line if line == "[DONE]" else json.loads(line) for line in lines]


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "description": "A tool", "parameters": parameters}}


class Scripted:
    """An engine that answers every request with the same tokens, and then with `failure` or the end of the turn."""

    def __init__(self, engine, tokens, failure=None):
        self._engine = engine
        self._tokens = tokens
        self._failure = failure
        self.requests = []

    def __getattr__(self, name):
        return getattr(self._engine, name)

    def submit(self, request, deliver):
        self.requests.append(request)
        deliver(PrefillEvent(len(request.prompt), 0, 0, 0.0))
        for count, token in enumerate([*self._tokens, *([] if self._failure else [tiny.IM_END])], 1):
            end = "stop" if token == tiny.IM_END else "length" if count == request.sampling.max_tokens else None
            deliver(TokenEvent(token, None, end, count / 1000, 0))
            if end:
                break
        else:
            deliver(self._failure)
        return types.SimpleNamespace(cancelled=False)


@dataclass
class Said:
    text: str = ""
    reasoning: str = ""
    calls: list = field(default_factory=list)  # names with arguments
    cut: bool = False


class Server:
    def __init__(self, service, url, engine):
        self.service = service
        self.url = url
        self.engine = engine
        self.http = httpx.Client(base_url=url, timeout=120, trust_env=False)
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
        self.anthropic = anthropic.Anthropic(base_url=url, api_key="none", max_retries=0, timeout=120)

    def load(self, engine=None, sampling=None, **chat):
        self.service.set_ready(InputProcessor(engine or self.engine, ChatOptions().take(chat), sampling or Sampling()))

    def script(self, text, failure=None, **chat):
        """Bytes come one to a token, and text in the tokenizer's own pieces."""
        tokens = list(text) if isinstance(text, bytes) else self.engine.model.tokenizer.encode(text)
        engine = Scripted(self.engine, tokens, failure)
        self.load(engine, **chat)
        return engine

    def post(self, path, **body):
        return self.http.post(path, json=body)

    def complete(self, **request):
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # OpenAI's view of this route
            return self.openai.completions.create(model="m", **request)

    def ask(self, route, stream=False, *, messages=HI, tools=(), choice=None, schema=None, **fields):
        """`tools` are in the shape of chat completions, and `choice` is "required" or a name."""
        if route in CHATS:
            functions = [each["function"] for each in tools]
            return getattr(self, f"_{route}")(stream, messages, functions, choice, schema, fields)
        prompt = self.post("/apply-template", messages=messages).json()["prompt"]
        return getattr(self, f"_{route}")(stream, prompt, fields | ({"json_schema": schema} if schema else {}))

    def _chat(self, stream, messages, functions, choice, schema, fields):
        named = {"type": "function", "function": {"name": choice}}
        given = _given(
            tools=[{"type": "function", "function": function} for function in functions],
            tool_choice=choice if choice in (None, "required", "none") else named,
            response_format=schema and {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}},
        )
        result = self.openai.chat.completions.create(
            model="m", messages=messages, stream=stream, extra_body=fields, **given
        )
        choices = [chunk.choices[0] for chunk in result] if stream else result.choices
        parts = [choice.delta if stream else choice.message for choice in choices]
        calls = []
        for call in (call for part in parts for call in part.tool_calls or []):
            calls += [[call.function.name, ""]] if call.id else []
            calls[-1][1] += call.function.arguments
        text = "".join(part.content or "" for part in parts)
        reasoning = "".join(getattr(part, "reasoning_content", "") for part in parts)
        cut = choices[-1].finish_reason == "length"
        assert cut or choices[-1].finish_reason == ("tool_calls" if calls else "stop")
        return Said(text, reasoning, [(name, json.loads(arguments)) for name, arguments in calls], cut)

    def _responses(self, stream, messages, functions, choice, schema, fields):
        request = {"model": "m", "input": messages, "extra_body": fields} | _given(
            tools=[{"type": "function"} | function for function in functions],
            tool_choice=choice if choice in (None, "required", "none") else {"type": "function", "name": choice},
            text=schema and {"format": {"type": "json_schema", "name": "s", "schema": schema}},
        )
        if stream:
            with self.openai.responses.stream(**request) as live:
                pieces = [event.delta for event in live if event.type == "response.output_text.delta"]
                result = live.get_final_response()
            assert "".join(pieces) == result.output_text
        else:
            result = self.openai.responses.create(**request)
        reasoning = "".join(part.text for item in result.output if item.type == "reasoning" for part in item.content)
        calls = [(item.name, json.loads(item.arguments)) for item in result.output if item.type == "function_call"]
        return Said(result.output_text, reasoning, calls, result.status == "incomplete")

    def _messages(self, stream, messages, functions, choice, schema, fields):
        choices = {"required": {"type": "any"}, "none": {"type": "none"}, None: None}
        limit = fields.pop("max_tokens", None) or max(self.service.input_processor.sampling.max_tokens, 0) or 16000
        request = {"model": "m", "messages": messages, "max_tokens": limit, "extra_body": fields} | _given(
            tools=[{"name": f["name"], "description": "A tool", "input_schema": f["parameters"]} for f in functions],
            tool_choice=choices.get(choice, {"type": "tool", "name": choice}),
            output_config=schema and {"format": {"type": "json_schema", "schema": schema}},
        )
        if stream:
            with self.anthropic.messages.stream(**request) as live:
                result = live.get_final_message()
        else:
            result = self.anthropic.messages.create(**request)
        text, reasoning = (
            "".join(getattr(block, kind) for block in result.content if block.type == kind)
            for kind in ("text", "thinking")
        )
        calls = [(block.name, block.input) for block in result.content if block.type == "tool_use"]
        return Said(text, reasoning, calls, result.stop_reason == "max_tokens")

    def _completions(self, stream, prompt, fields):
        result = self.complete(prompt=prompt, stream=stream, extra_body=fields)
        choices = [chunk.choices[0] for chunk in result] if stream else result.choices
        return Said("".join(choice.text for choice in choices), cut=choices[-1].finish_reason == "length")

    def _native(self, stream, prompt, fields):
        response = self.post("/completion", prompt=prompt, stream=stream, **fields).raise_for_status()
        chunks = events(response) if stream else [response.json()]
        return Said("".join(chunk["content"] for chunk in chunks), cut=chunks[-1]["stop_type"] == "limit")


def _given(**fields):
    return {name: value for name, value in fields.items() if value}


@contextlib.contextmanager
def running(engine, **options):
    """A server with no model loaded yet."""
    options = ServerOptions().take({"port": 0, "grpc_port": 0} | options)
    service = Service(options, "tiny")
    with listen(options) as sockets, run_servers(service, sockets):
        server = Server(service, address(sockets[0], "http"), engine)
        with server.http, server.openai, server.anthropic:
            yield server
