"""The Inference service. When a deadline passes or a client cancels, gRPC cancels the handler, which stops the work."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import unquote

import grpc

from jinfer.engine.events import AsyncDeltas
from jinfer.engine.prompts import Prompter
from jinfer.engine.reply import ReplyBuilder
from jinfer.errors import BusyError, ContextError, JinferError, RequestError, UnavailableError
from jinfer.serving import record
from jinfer.serving.grpc import inference_pb2 as pb
from jinfer.serving.grpc.requests import is_too_large, read_chat, read_constraint, read_prompt, read_sampling
from jinfer.serving.grpc.responses import write_delta, write_model_info, write_reply, write_statistics
from jinfer.serving.limits import SIZE_LIMIT
from jinfer.serving.service import Service
from jinfer.serving.tracebacks import clear_tracebacks

log = logging.getLogger(__name__)

_CODES = {
    ContextError: grpc.StatusCode.OUT_OF_RANGE,
    RequestError: grpc.StatusCode.INVALID_ARGUMENT,
    BusyError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    UnavailableError: grpc.StatusCode.UNAVAILABLE,
    JinferError: grpc.StatusCode.INTERNAL,
}

Context = Any  # grpc.aio.ServicerContext
Method = Callable[["Inference", Prompter, Any, Context], Awaitable[Any]]
Build = Callable[[Prompter, Any], ReplyBuilder]


async def abort(context: Context, code: grpc.StatusCode, details: str) -> None:
    entry = record.current.get()
    entry.status, entry.client = code.name, _client(context)
    await context.abort(code, details.encode(errors="backslashreplace").decode())


def _client(context: Context) -> str:
    """gRPC gives "ipv4:127.0.0.1:1234" or "ipv6:%5B::1%5D:1234"."""
    return unquote(context.peer()).partition(":")[2].rpartition(":")[0].strip("[]")


def _served(method: Method) -> Callable[["Inference", Any, Context], Awaitable[Any]]:
    """Gives the method the prompter, and the call its status."""

    async def handle(self: "Inference", request: Any, context: Context) -> Any:
        entry = record.current.get()
        entry.status, entry.client = "CANCELLED", _client(context)  # unless it comes to an end
        if is_too_large(request):
            await abort(context, grpc.StatusCode.RESOURCE_EXHAUSTED, f"the request is larger than {SIZE_LIMIT}")
        try:
            async with self.service.attending() as prompter:
                response = await method(self, prompter, request, context)
            entry.status = "OK"
            return response
        except JinferError as error:
            clear_tracebacks(error)
            await abort(context, next(code for kind, code in _CODES.items() if isinstance(error, kind)), str(error))
        except grpc.aio.BaseError:  # a write to a client that has gone
            return None
        except Exception as error:
            log.exception("a request failed, which is a fault in jinfer")
            await abort(context, grpc.StatusCode.INTERNAL, f"internal error: {type(error).__name__}")

    return handle


class Inference:
    def __init__(self, service: Service) -> None:
        self.service = service

    @_served
    async def Generate(self, prompter: Prompter, request: pb.GenerateRequest, context: Context) -> pb.Reply:
        return await self._reply(_completion, prompter, request)

    @_served
    async def GenerateStream(self, prompter: Prompter, request: pb.GenerateRequest, context: Context) -> None:
        await self._stream(_completion, prompter, request, context)

    @_served
    async def Chat(self, prompter: Prompter, request: pb.ChatRequest, context: Context) -> pb.Reply:
        return await self._reply(_chat, prompter, request)

    @_served
    async def ChatStream(self, prompter: Prompter, request: pb.ChatRequest, context: Context) -> None:
        await self._stream(_chat, prompter, request, context)

    @_served
    async def Tokenize(self, prompter: Prompter, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        return await asyncio.to_thread(_tokenize, prompter, request)

    @_served
    async def Detokenize(self, prompter: Prompter, request: pb.DetokenizeRequest, _: Context) -> pb.DetokenizeResponse:
        decode, special = prompter.tokenizer.decode, request.special or not request.HasField("special")
        return pb.DetokenizeResponse(text=await asyncio.to_thread(decode, request.token_ids, special=special))

    @_served
    async def GetModelInfo(self, prompter: Prompter, request: pb.GetModelInfoRequest, _: Context) -> pb.ModelInfo:
        return write_model_info(prompter, self.service.names)

    @_served
    async def GetStatistics(self, prompter: Prompter, request: pb.GetStatisticsRequest, _: Context) -> pb.Statistics:
        return write_statistics(prompter.engine.statistics())

    @_served
    async def Sleep(self, prompter: Prompter, request: pb.SleepRequest, context: Context) -> pb.SleepResponse:
        await self.service.act(lambda: self.service.unload(prompter.engine))
        return pb.SleepResponse()

    @_served
    async def Wake(self, prompter: Prompter, request: pb.WakeRequest, context: Context) -> pb.WakeResponse:
        await self.service.act(lambda: self.service.load(prompter.engine))
        return pb.WakeResponse()

    async def _prepare(self, build: Build, prompter: Prompter, request: Any) -> ReplyBuilder:
        builder = await asyncio.to_thread(build, prompter, request)
        record.current.get().builders = [builder]
        await self.service.rouse(prompter.engine)
        return builder

    async def _reply(self, build: Build, prompter: Prompter, request: Any) -> pb.Reply:
        reply = await AsyncDeltas(prompter.engine, await self._prepare(build, prompter, request)).reply()
        return await asyncio.to_thread(write_reply, reply, prompter.tokenizer)

    async def _stream(self, build: Build, prompter: Prompter, request: Any, context: Context) -> None:
        builder = await self._prepare(build, prompter, request)
        with AsyncDeltas(prompter.engine, builder, progress=request.return_progress) as deltas:
            async for delta in deltas:
                await context.write(write_delta(delta, prompter.tokenizer))


def _completion(prompter: Prompter, request: pb.GenerateRequest) -> ReplyBuilder:
    sampling = read_sampling(request.sampling, prompter.sampling)
    return prompter.completion(read_prompt(request), sampling, read_constraint(request.constraint))


def _chat(prompter: Prompter, request: pb.ChatRequest) -> ReplyBuilder:
    return prompter.chat(read_chat(request), read_sampling(request.sampling, prompter.sampling))


def _tokenize(prompter: Prompter, request: pb.TokenizeRequest) -> pb.TokenizeResponse:
    tokenizer, parse_special = prompter.tokenizer, request.parse_special or not request.HasField("parse_special")
    ids = tokenizer.encode(request.text, add_special=request.add_special, parse_special=parse_special)
    pieces = [tokenizer.piece(token, special=True) for token in ids] if request.with_pieces else []
    return pb.TokenizeResponse(token_ids=ids, pieces=pieces)
