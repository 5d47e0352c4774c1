"""The Inference service. When a deadline passes or a client cancels, gRPC cancels the handler, which stops the work."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import unquote

import grpc

from jinfer.errors import BusyError, ContextError, JinferError, RequestError, UnavailableError
from jinfer.frontend.input_processor import InputProcessor
from jinfer.frontend.output_processor import OutputProcessor
from jinfer.frontend.streaming import AsyncDeltas
from jinfer.serving import access_log
from jinfer.serving.grpc import inference_pb2 as pb
from jinfer.serving.grpc.requests import is_too_large, read_chat, read_constraint, read_prompt, read_sampling
from jinfer.serving.grpc.responses import write_delta, write_model_info, write_reply, write_statistics
from jinfer.serving.limits import MAX_BODY_BYTES, SIZE_LIMIT
from jinfer.serving.service import Service
from jinfer.serving.tracebacks import clear_tracebacks

log = logging.getLogger(__name__)

_IDS_AT_ONCE = 1 << 16  # protobuf holds the GIL while it copies them
_CODES = {
    ContextError: grpc.StatusCode.OUT_OF_RANGE,
    RequestError: grpc.StatusCode.INVALID_ARGUMENT,
    BusyError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    UnavailableError: grpc.StatusCode.UNAVAILABLE,
    JinferError: grpc.StatusCode.INTERNAL,
}

Context = Any  # grpc.aio.ServicerContext
Method = Callable[["Inference", InputProcessor, Any, Context], Awaitable[Any]]
Prepare = Callable[[InputProcessor, Any], OutputProcessor]


async def abort(context: Context, code: grpc.StatusCode, details: str) -> None:
    """Ends a call with an error, and notes that in the access log."""
    entry = access_log.current.get()
    entry.status = code.name
    entry.client = _client(context)
    await context.abort(code, details.encode(errors="backslashreplace").decode())


def _client(context: Context) -> str:
    """Gives the client's IP address. gRPC writes it as "ipv4:127.0.0.1:1234" or "ipv6:%5B::1%5D:1234"."""
    return unquote(context.peer()).partition(":")[2].rpartition(":")[0].strip("[]")


def _rpc_method(method: Method) -> Callable[["Inference", Any, Context], Awaitable[Any]]:
    """Wraps a method: checks the request's size, passes the input processor, and turns errors into status codes."""

    async def handle(self: "Inference", request: Any, context: Context) -> Any:
        entry = access_log.current.get()
        entry.status = "CANCELLED"  # unless the call reaches its end
        entry.client = _client(context)
        if request.ByteSize() > MAX_BODY_BYTES and await asyncio.to_thread(is_too_large, request):
            await abort(context, grpc.StatusCode.RESOURCE_EXHAUSTED, f"the request is larger than {SIZE_LIMIT}")
        try:
            async with self.service.track_request() as input_processor:
                response = await method(self, input_processor, request, context)
            entry.status = "OK"
            return response
        except JinferError as error:
            clear_tracebacks(error)
            code = next(code for kind, code in _CODES.items() if isinstance(error, kind))
            await abort(context, code, str(error))
        except grpc.aio.BaseError:  # a write to a client that has gone
            return None
        except Exception as error:
            log.exception("a request failed, which is a fault in jinfer")
            await abort(context, grpc.StatusCode.INTERNAL, f"internal error: {type(error).__name__}")

    return handle


class Inference:
    def __init__(self, service: Service) -> None:
        self.service = service

    @_rpc_method
    async def Generate(
        self, input_processor: InputProcessor, request: pb.GenerateRequest, context: Context
    ) -> pb.Reply:
        return await self._reply(_completion, input_processor, request)

    @_rpc_method
    async def GenerateStream(
        self, input_processor: InputProcessor, request: pb.GenerateRequest, context: Context
    ) -> None:
        await self._stream(_completion, input_processor, request, context)

    @_rpc_method
    async def Chat(self, input_processor: InputProcessor, request: pb.ChatRequest, context: Context) -> pb.Reply:
        return await self._reply(_chat, input_processor, request)

    @_rpc_method
    async def ChatStream(self, input_processor: InputProcessor, request: pb.ChatRequest, context: Context) -> None:
        await self._stream(_chat, input_processor, request, context)

    @_rpc_method
    async def Tokenize(
        self, input_processor: InputProcessor, request: pb.TokenizeRequest, context: Context
    ) -> pb.TokenizeResponse:
        return await asyncio.to_thread(_tokenize, input_processor, request)

    @_rpc_method
    async def Detokenize(
        self, input_processor: InputProcessor, request: pb.DetokenizeRequest, _: Context
    ) -> pb.DetokenizeResponse:
        special = request.special or not request.HasField("special")
        text = await asyncio.to_thread(input_processor.tokenizer.decode, request.token_ids, special=special)
        return pb.DetokenizeResponse(text=text)

    @_rpc_method
    async def GetModelInfo(
        self, input_processor: InputProcessor, request: pb.GetModelInfoRequest, _: Context
    ) -> pb.ModelInfo:
        return write_model_info(input_processor, self.service.model_names)

    @_rpc_method
    async def GetStatistics(
        self, input_processor: InputProcessor, request: pb.GetStatisticsRequest, _: Context
    ) -> pb.Statistics:
        return write_statistics(input_processor.engine.statistics())

    @_rpc_method
    async def Sleep(
        self, input_processor: InputProcessor, request: pb.SleepRequest, context: Context
    ) -> pb.SleepResponse:
        await self.service.run_action(lambda: self.service.unload(input_processor.engine))
        return pb.SleepResponse()

    @_rpc_method
    async def Wake(self, input_processor: InputProcessor, request: pb.WakeRequest, context: Context) -> pb.WakeResponse:
        await self.service.run_action(lambda: self.service.load(input_processor.engine))
        return pb.WakeResponse()

    async def _prepare(self, prepare: Prepare, input_processor: InputProcessor, request: Any) -> OutputProcessor:
        output = await asyncio.to_thread(prepare, input_processor, request)
        access_log.current.get().outputs = [output]
        await self.service.wake_if_asleep(input_processor.engine)
        return output

    async def _reply(self, prepare: Prepare, input_processor: InputProcessor, request: Any) -> pb.Reply:
        output = await self._prepare(prepare, input_processor, request)
        reply = await AsyncDeltas(input_processor.engine, output).reply()
        return await asyncio.to_thread(write_reply, reply, input_processor.tokenizer)

    async def _stream(self, prepare: Prepare, input_processor: InputProcessor, request: Any, context: Context) -> None:
        output = await self._prepare(prepare, input_processor, request)
        with AsyncDeltas(input_processor.engine, output, progress=request.return_progress) as deltas:
            async for delta in deltas:
                await context.write(write_delta(delta, input_processor.tokenizer))


def _completion(input_processor: InputProcessor, request: pb.GenerateRequest) -> OutputProcessor:
    sampling = read_sampling(request.sampling, input_processor.sampling)
    return input_processor.completion(read_prompt(request), sampling, read_constraint(request.constraint))


def _chat(input_processor: InputProcessor, request: pb.ChatRequest) -> OutputProcessor:
    return input_processor.chat(read_chat(request), read_sampling(request.sampling, input_processor.sampling))


def _tokenize(input_processor: InputProcessor, request: pb.TokenizeRequest) -> pb.TokenizeResponse:
    tokenizer = input_processor.tokenizer
    parse_special = request.parse_special or not request.HasField("parse_special")
    ids = tokenizer.encode_packed(request.text, add_special=request.add_special, parse_special=parse_special)
    response = pb.TokenizeResponse()
    for start in range(0, len(ids), _IDS_AT_ONCE):
        some = ids[start : start + _IDS_AT_ONCE].tolist()
        response.token_ids.extend(some)
        if request.with_pieces:
            response.pieces.extend([tokenizer.piece(token, special=True) for token in some])
    return response
