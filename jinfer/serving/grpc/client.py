"""A small client for `jinfer serve`, with the keywords of `LLM`. It needs no JAX."""

import io
import json
import secrets
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import grpc

from jinfer.errors import RequestError
from jinfer.multimodal.reading import InputImage
from jinfer.options.declare import ON_OFF_AUTO, refuse_unknown
from jinfer.options.sampling import Sampling
from jinfer.serving.grpc import inference_pb2 as pb
from jinfer.serving.grpc.inference_pb2_grpc import InferenceStub
from jinfer.text.messages import pdf
from jinfer.text.messages.legacy import with_standard_tool_messages
from jinfer.text.messages.normalize import is_thinking, reasoning_of
from jinfer.text.messages.parts import is_image, source_of, text_of
from jinfer.text.strings import map_strings, well_formed

Prompt = str | Sequence[int]
Messages = Sequence[Mapping[str, Any] | pb.Reply]

_FORMATS = {
    None: "UNSPECIFIED",
    "auto": "SEPARATE",
    "deepseek": "SEPARATE",
    "none": "INLINE",
    "deepseek-legacy": "BOTH",
}


class Client:
    """Calls a server over gRPC. Results are the proto's messages, and a call that fails raises grpc.RpcError.

    `tls` is True to trust the usual authorities, or the PEM of one to trust. `timeout` is each call's deadline.
    """

    def __init__(
        self,
        target: str = "127.0.0.1:50051",
        *,
        api_key: str | None = None,
        tls: bool | bytes = False,
        timeout: float | None = None,
    ) -> None:
        options = [("grpc.max_receive_message_length", -1)]
        if tls is False:
            self._channel = grpc.insecure_channel(target, options)
        else:
            credentials = grpc.ssl_channel_credentials(None if tls is True else tls)
            self._channel = grpc.secure_channel(target, credentials, options)
        self._stub = InferenceStub(self._channel)
        self._call = {"timeout": timeout, "metadata": [("authorization", f"Bearer {api_key}")] if api_key else []}

    def chat(self, messages: Messages, **options: Any) -> pb.Reply:
        """Generates the next turn. Messages and tools have OpenAI's shapes, and a `Reply` counts as a message."""
        return self._stub.Chat(_request(_chat, messages, options), **self._call)

    def generate(self, prompt: Prompt, **options: Any) -> pb.Reply:
        return self._stub.Generate(_request(_generate, prompt, options), **self._call)

    def stream(self, prompt: Prompt | Messages, **options: Any) -> Iterator[pb.Delta]:
        """Streams the deltas of `chat` or `generate`. Dropping the iterator aborts the request."""
        if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping | pb.Reply):
            return self._stub.ChatStream(_request(_chat, prompt, options), **self._call)
        return self._stub.GenerateStream(_request(_generate, prompt, options), **self._call)

    def tokenize(self, text: str, *, add_special: bool = False, parse_special: bool = True) -> list[int]:
        request = pb.TokenizeRequest(text=well_formed(text), add_special=add_special, parse_special=parse_special)
        return list(self._stub.Tokenize(request, **self._call).token_ids)

    def detokenize(self, token_ids: Sequence[int], *, special: bool = True) -> str:
        return self._stub.Detokenize(pb.DetokenizeRequest(token_ids=token_ids, special=special), **self._call).text

    def model_info(self) -> pb.ModelInfo:
        return self._stub.GetModelInfo(pb.GetModelInfoRequest(), **self._call)

    def statistics(self) -> pb.Statistics:
        return self._stub.GetStatistics(pb.GetStatisticsRequest(), **self._call)

    def sleep(self) -> None:
        self._stub.Sleep(pb.SleepRequest(), **self._call)

    def wake(self) -> None:
        self._stub.Wake(pb.WakeRequest(), **self._call)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _request(build: Any, prompt: Any, options: dict[str, Any]) -> Any:
    try:
        given = {name: value for name, value in options.items() if value is not None}
        with pdf.one_request(scope=options.get("cache_salt")):
            return build(prompt, map_strings(well_formed, given))
    except RequestError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise RequestError(f"the request does not fit the proto: {type(error).__name__}: {error}") from None


def _generate(prompt: Prompt, options: dict[str, Any]) -> pb.GenerateRequest:
    given: dict[str, Any] = {"text": well_formed(prompt)} if isinstance(prompt, str) else {"token_ids": {"ids": prompt}}
    return pb.GenerateRequest(**given, **_common(options))


def _chat(messages: Messages, options: dict[str, Any]) -> pb.ChatRequest:
    choice = options.pop("tool_choice", "auto")
    parallel = options.pop("parallel_tool_calls", None)
    reasoning = {name: options.pop(f"reasoning_{name}", None) for name in ("effort", "budget", "budget_message")}
    enabled = ON_OFF_AUTO.check(options.pop("reasoning", "auto"))
    reasoning_format = _FORMATS[options.pop("reasoning_format", None)]
    return pb.ChatRequest(
        messages=[_message(message) for message in with_standard_tool_messages(messages)],
        tools=[_tool(tool["function"]) for tool in options.pop("tools", ())],
        tool_choice=_choice(choice),
        parallel_tool_calls=False if "function" in choice else parallel,
        reasoning=pb.Reasoning(enabled=enabled, format=f"FORMAT_{reasoning_format}", **reasoning),
        chat_template_kwargs=_json(options.pop("chat_template_kwargs", None)),
        continue_final_message=options.pop("continue_final_message", None),
        **_common(options),
    )


def _common(options: dict[str, Any]) -> dict[str, Any]:
    if {"json_schema", "grammar"} <= options.keys():
        raise ValueError("give json_schema or grammar, not both")
    json_schema = _json(options.pop("json_schema", None))
    constraint = pb.Constraint(json_schema=json_schema, grammar=options.pop("grammar", None))
    progress = options.pop("return_progress", None)
    return {"constraint": constraint, "return_progress": progress, "sampling": _sampling(options)}


def _sampling(options: dict[str, Any]) -> pb.Sampling:
    refuse_unknown(options, [Sampling])
    names = [option.name for option in Sampling.options() if options.keys() & option.keywords]
    checked = Sampling().take(options)
    explicit: dict[str, Any] = {  # an empty list and a missing seed would mean the server's default
        "samplers": checked.samplers or [""],
        "dry_sequence_breakers": checked.dry_sequence_breakers or ["none"],
        "seed": checked.seed if checked.seed >= 0 else secrets.randbits(64),
        "logit_bias": dict(checked.logit_bias),
    }
    return pb.Sampling(**{name: explicit.get(name, getattr(checked, name)) for name in names if name != "mirostat"})


def _message(message: Mapping[str, Any] | pb.Reply) -> pb.Message:
    if isinstance(message, pb.Reply):
        return pb.Message(
            role="assistant", content=message.text, reasoning_content=message.reasoning, tool_calls=message.tool_calls
        )
    message = map_strings(well_formed, message)
    content = message.get("content") or ""
    calls = [(call.get("id"), call["function"]) for call in message.get("tool_calls") or ()]
    return pb.Message(
        **{key: message.get(key) for key in ("role", "tool_call_id", "name")},
        reasoning_content=reasoning_of(message),
        parts=[{"text": content}] if isinstance(content, str) else list(map(_part, content)),
        tool_calls=[{"id": id, "name": call["name"], "arguments": _json(call.get("arguments"))} for id, call in calls],
    )


def _part(part: Mapping[str, Any]) -> pb.Part:
    if not is_image(part):
        return pb.Part(text="" if is_thinking(part) else text_of(part, "a part"))
    image = InputImage(source_of(part), "an image", opens_files=True)
    if isinstance(image.content, bytes):
        return pb.Part(image=pb.Image(data=image.content))
    file = io.BytesIO()
    image.decode().save(file, "PNG", compress_level=1)
    return pb.Part(image=pb.Image(data=file.getvalue()))


def _tool(function: Mapping[str, Any]) -> pb.Tool:
    plain = {key: function.get(key) for key in ("name", "description", "strict")}
    return pb.Tool(**plain, parameters=_json(function.get("parameters")))


def _choice(choice: Any) -> pb.ToolChoice:
    named: Any = {"mode": choice} if isinstance(choice, str) else choice.get("allowed_tools", {"tools": [choice]})
    names = [tool["function"]["name"] for tool in named.get("tools", ())]
    return pb.ToolChoice(mode=f"MODE_{named.get('mode', 'required').upper()}", names=names)


def _json(value: Any) -> str | None:
    return value if isinstance(value, str | None) else json.dumps(value, ensure_ascii=False)
