"""The soak's clients: one question in each protocol's own package, and the ways in which clients go wrong."""

import base64
import contextlib
import io
import json
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import anthropic
import grpc
import httpx
import openai

import jinfer
from benchmarks.clients import HOST, Server
from tests.drawings import discs

WAYS = "openai", "anthropic", "grpc"
PATIENCE = 600  # seconds for one request
SCHEMA = {
    "type": "object",
    "properties": {"room": {"enum": ["hall", "attic", "cellar"]}, "lit": {"type": "boolean"}},
    "required": ["room", "lit"],
    "additionalProperties": False,
}
FUNCTION = {"name": "set_light", "description": "Switches a light"}
TOOLS = [{"type": "function", "function": FUNCTION | {"parameters": SCHEMA}}]


class Turn(NamedTuple):
    role: str
    text: str
    image: int | None = None  # the seed of its drawing


@dataclass(frozen=True)
class Question:
    way: str
    turns: tuple[Turn, ...]
    streams: bool
    calls: bool  # a call is forced
    max_tokens: int
    temperature: float
    seed: int

    @property
    def sampling(self) -> dict[str, Any]:
        return {"temperature": self.temperature, "seed": self.seed}


class Said(NamedTuple):
    """What must not depend on the load."""

    text: str
    arguments: str  # of its calls
    tokens: int
    finish: str


class Clients:
    """Threads can share it. None of the clients retries."""

    def __init__(self, server: Server) -> None:
        url = f"http://{HOST}:{server.port}"
        self._server = server
        self.http = httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False)
        common = {"api_key": "none", "max_retries": 0, "timeout": PATIENCE}
        self.openai = openai.OpenAI(base_url=f"{url}/v1", **common)
        self.anthropic = anthropic.Anthropic(base_url=url, **common)
        self.grpc = jinfer.Client(f"{HOST}:{server.grpc_port}", timeout=PATIENCE)

    def ask(self, question: Question) -> tuple[Said, int]:
        """Gives the prompt's cached tokens too."""
        return getattr(self, f"_{question.way}")(question)

    def hang_up(self, question: Question, rng: random.Random, pause: Callable[[float], object]) -> None:
        """Before the reply, or in the middle of it."""
        request = {"max_tokens": 1000, "ignore_eos": True}
        if question.way == "grpc":
            call = self.grpc.stream(_messages(question, _image_url), **request)
            next(call) if question.streams else pause(rng.random() / 50)
            call.cancel()
            return
        is_openai = question.way == "openai"
        request |= {"messages": _messages(question, _image_url if is_openai else _image), "stream": question.streams}
        path = "/v1/chat/completions" if is_openai else "/v1/messages"
        with contextlib.closing(self._server.send(path, request)) as connection:
            if question.streams and rng.random() < 0.5:
                with connection.getresponse() as response:
                    assert response.status == 200, f"{response.status}: {response.read()}"
                    response.read(rng.randint(1, 2000))
            else:
                pause(rng.random() / 50)

    def blunder(self, rng: random.Random, context: int) -> None:
        """Each must be refused as the client's own fault."""
        hi = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
        bodies = [
            ("/v1/chat/completions", json.dumps(hi)[: rng.randint(1, 40)], 400),
            ("/v1/chat/completions", hi | {"temperature": "warm"}, 400),
            ("/v1/chat/completions", hi | {"grammar": f"root ::= rule{rng.getrandbits(32)}"}, 400),
            ("/v1/messages", hi | {"tool_choice": {"type": "tool", "name": "absent"}}, 400),
            ("/completion", {"prompt": [5] * context}, 400),
            ("/slots/0?action=restore", {"filename": "../absent"}, 400),
            ("/v1/absent", hi, 404),
        ]
        calls = [([2**30], "INVALID_ARGUMENT"), ([5] * context, "OUT_OF_RANGE")]
        if rng.random() < 0.75:
            path, body, status = rng.choice(bodies)
            response = self.http.post(path, content=body if isinstance(body, str) else json.dumps(body))
            assert response.status_code == status, f"{path} gave {response.status_code}: {response.text}"
        else:
            prompt, code = rng.choice(calls)
            with _ending_in(code) as outcome:
                self.grpc.generate(prompt)
            assert outcome, f"a call that should be {code} succeeded"

    def poll(self) -> bool:
        """As a monitor does. Gives whether the model sleeps."""
        for path in ("/health", "/metrics", "/slots", "/v1/models"):
            self.http.get(path).raise_for_status()
        self.grpc.statistics()
        return self.http.get("/props").raise_for_status().json()["is_sleeping"]

    def unload(self, by_grpc: bool) -> bool:
        """False if it is refused since requests are open."""
        if by_grpc:
            with _ending_in("RESOURCE_EXHAUSTED") as refusals:
                self.grpc.sleep()
            return not refusals
        response = self.http.post("/models/unload", json={"model": "m"})
        return response.status_code != 429 and response.raise_for_status().json()["success"]

    def on_slot(self, action: str, slot: int) -> bool:
        """False if a restore is refused since running requests fill the pool."""
        response = self.http.post(f"/slots/{slot}?action={action}", json={"filename": "named"})
        return (action, response.status_code) != ("restore", 429) and response.raise_for_status().is_success

    def _openai(self, question: Question) -> tuple[Said, int]:
        request = {"tools": TOOLS, "tool_choice": TOOLS[0]} if question.calls else {}
        request |= {"stream": True, "stream_options": {"include_usage": True}} if question.streams else {}
        messages = _messages(question, _image_url)
        limit = question.max_tokens
        result = self.openai.chat.completions.create(
            model="m", messages=messages, max_tokens=limit, extra_body=question.sampling, **request
        )
        chunks = list(result) if question.streams else [result]
        choices = [choice for chunk in chunks for choice in chunk.choices]
        usage = chunks[-1].usage
        parts = [choice.delta if question.streams else choice.message for choice in choices]
        text = "".join(getattr(part, "reasoning_content", "") + (part.content or "") for part in parts)
        arguments = "".join(call.function.arguments for part in parts for call in part.tool_calls or [])
        said = Said(text, arguments, usage.completion_tokens, choices[-1].finish_reason)
        return said, usage.prompt_tokens_details.cached_tokens

    def _anthropic(self, question: Question) -> tuple[Said, int]:
        request = {"model": "m", "messages": _messages(question, _image), "max_tokens": question.max_tokens}
        if question.calls:
            request["tools"] = [FUNCTION | {"input_schema": SCHEMA}]
            request["tool_choice"] = {"type": "tool", "name": FUNCTION["name"]}
        if question.streams:
            with self.anthropic.messages.stream(**request, extra_body=question.sampling) as stream:
                result = stream.get_final_message()
        else:
            result = self.anthropic.messages.create(**request, extra_body=question.sampling)
        text = "".join(getattr(block, block.type) for block in result.content if block.type != "tool_use")
        arguments = "".join(json.dumps(block.input) for block in result.content if block.type == "tool_use")
        said = Said(text, arguments, result.usage.output_tokens, result.stop_reason)
        return said, result.usage.cache_read_input_tokens

    def _grpc(self, question: Question) -> tuple[Said, int]:
        request = {"tools": TOOLS, "tool_choice": TOOLS[0]} if question.calls else {}
        request |= question.sampling | {"max_tokens": question.max_tokens}
        result = (self.grpc.stream if question.streams else self.grpc.chat)(_messages(question, _image_url), **request)
        parts = list(result) if question.streams else [result]
        text = "".join(part.reasoning + part.text for part in parts)
        usage = parts[-1].usage
        arguments = "".join(call.arguments for part in parts for call in part.tool_calls)
        return Said(text, arguments, usage.completion_tokens, str(parts[-1].finish_reason)), usage.cached_tokens


@contextlib.contextmanager
def _ending_in(code: str) -> Iterator[list[grpc.RpcError]]:
    caught: list[grpc.RpcError] = []
    try:
        yield caught
    except grpc.RpcError as error:
        if error.code().name != code:
            raise
        caught.append(error)


def _messages(question: Question, part: Callable[[str], dict]) -> list[dict]:
    def content(turn: Turn) -> list[dict]:
        return [part(_drawing(turn.image))] if turn.image is not None else []

    return [{"role": t.role, "content": [*content(t), {"type": "text", "text": t.text}]} for t in question.turns]


def _drawing(seed: int) -> str:
    rng = random.Random(seed)
    discs(rng.randint(64, 256), rng.randint(64, 256), seed).save(file := io.BytesIO(), "PNG", compress_level=1)
    return base64.b64encode(file.getvalue()).decode()


def _image_url(data: str) -> dict:
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}


def _image(data: str) -> dict:
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
