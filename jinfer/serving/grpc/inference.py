"""The Inference service. When a deadline passes or a client cancels, gRPC cancels the handler, which stops the work."""

import asyncio
import functools
import logging
from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from jinfer.engine.events import AsyncDeltas
from jinfer.engine.prompts import Prompter
from jinfer.engine.reply import ReplyBuilder
from jinfer.errors import BusyError, ContextError, JinferError, RequestError, UnavailableError
from jinfer.serving.dialects.fields import SIZE_LIMIT
from jinfer.serving.grpc import inference_pb2 as pb
from jinfer.serving.grpc.requests import is_too_large, read_chat, read_constraint, read_prompt, read_sampling
from jinfer.serving.grpc.responses import write_delta, write_model_info, write_reply, write_statistics
from jinfer.serving.service import Service

log = logging.getLogger(__name__)

_CODES = {
    ContextError: grpc.StatusCode.OUT_OF_RANGE,
    RequestError: grpc.StatusCode.INVALID_ARGUMENT,
    BusyError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    UnavailableError: grpc.StatusCode.UNAVAILABLE,
    JinferError: grpc.StatusCode.INTERNAL,
}

Context = Any  # grpc.aio.ServicerContext
Method = Callable[["Inference", Any, Context], Awaitable[Any]]


def _with_status(method: Method) -> Method:
    @functools.wraps(method)
    async def handle(self: "Inference", request: Any, context: Context) -> Any:
        if is_too_large(request):
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, f"the request is larger than {SIZE_LIMIT}")
        try:
            return await method(self, request, context)
        except JinferError as error:
            code = next(code for kind, code in _CODES.items() if isinstance(error, kind))
            await context.abort(code, str(error).encode(errors="backslashreplace").decode())
        except grpc.aio.BaseError:  # a write to a client that has gone
            return None
        except Exception as error:
            log.exception("a request failed, which is a fault in jinfer")
            await context.abort(grpc.StatusCode.INTERNAL, f"internal error: {type(error).__name__}")

    return handle


class Inference:
    def __init__(self, service: Service) -> None:
        self.service = service

    @_with_status
    async def Generate(self, request: pb.GenerateRequest, context: Context) -> pb.Reply:
        return await self._reply(_completion, request)

    @_with_status
    async def GenerateStream(self, request: pb.GenerateRequest, context: Context) -> None:
        await self._stream(_completion, request, context)

    @_with_status
    async def Chat(self, request: pb.ChatRequest, context: Context) -> pb.Reply:
        return await self._reply(_chat, request)

    @_with_status
    async def ChatStream(self, request: pb.ChatRequest, context: Context) -> None:
        await self._stream(_chat, request, context)

    @_with_status
    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        return await asyncio.to_thread(_tokenize, self.service.prompter, request)

    @_with_status
    async def Detokenize(self, request: pb.DetokenizeRequest, context: Context) -> pb.DetokenizeResponse:
        decode, special = self.service.prompter.tokenizer.decode, request.special or not request.HasField("special")
        return pb.DetokenizeResponse(text=await asyncio.to_thread(decode, request.token_ids, special=special))

    @_with_status
    async def GetModelInfo(self, request: pb.GetModelInfoRequest, context: Context) -> pb.ModelInfo:
        return write_model_info(self.service.prompter, self.service.names)

    @_with_status
    async def GetStatistics(self, request: pb.GetStatisticsRequest, context: Context) -> pb.Statistics:
        return write_statistics(self.service.prompter.engine.statistics())

    async def _reply(self, build: Callable[[Prompter, Any], ReplyBuilder], request: Any) -> pb.Reply:
        prompter = self.service.prompter
        reply = await AsyncDeltas(prompter.engine, await asyncio.to_thread(build, prompter, request)).reply()
        return await asyncio.to_thread(write_reply, reply, prompter.tokenizer)

    async def _stream(self, build: Callable[[Prompter, Any], ReplyBuilder], request: Any, context: Context) -> None:
        prompter = self.service.prompter
        builder = await asyncio.to_thread(build, prompter, request)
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
