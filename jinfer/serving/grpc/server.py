"""The gRPC server: its ports, its keys, and the standard services."""

import asyncio
import os
import socket
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from jinfer.errors import JinferError
from jinfer.options.server import ServerOptions
from jinfer.serving.access_log import AccessLogEntry
from jinfer.serving.grpc import inference_pb2, inference_pb2_grpc
from jinfer.serving.grpc.inference import Context, Inference, abort
from jinfer.serving.http.connection import handshake_seconds, max_connections
from jinfer.serving.http.sockets import grpc_socket
from jinfer.serving.limits import MAX_TOTAL_BYTES
from jinfer.serving.service import Service

INFERENCE = inference_pb2.DESCRIPTOR.services_by_name["Inference"].full_name
HEALTH = health_pb2.DESCRIPTOR.services_by_name["Health"].full_name
WATCH_SECONDS = 0.1
_IDLE_SECONDS = 60  # a client connects again by itself


async def start(service: Service) -> grpc.aio.Server:
    """Listens on --grpc-port. Until the model has loaded, health is NOT_SERVING and calls are UNAVAILABLE."""
    server = grpc.aio.server(
        interceptors=[_RequestInterceptor(service)], options=list(_channel_options(service.options).items())
    )
    inference_pb2_grpc.add_InferenceServicer_to_server(Inference(service), server)
    health_pb2_grpc.add_HealthServicer_to_server(_Health(service), server)
    reflection.enable_server_reflection([INFERENCE, HEALTH, reflection.SERVICE_NAME], server)
    options = service.options
    path = grpc_socket(options)
    for host in [path] if path else [host for host in dict.fromkeys(options.host) if not host.endswith(".sock")]:
        try:
            _listen(server, path or _tcp_address(host, options.grpc_port), options)
        except (OSError, RuntimeError) as error:
            number = getattr(error, "errno", None) or 0
            cause = os.strerror(number) if number > 0 else error
            place = path or f"{host} port {options.grpc_port}"
            advice = "turn it off with --grpc-port 0" if path else "choose another with --grpc-port, or 0 for none"
            raise JinferError(f"cannot listen for gRPC on {place}: {cause}; {advice}") from None
    await server.start()
    return server


def _channel_options(options: ServerOptions) -> dict[str, int]:
    idle_seconds = min(options.timeout, _IDLE_SECONDS) if options.timeout > 0 else _IDLE_SECONDS
    return {
        "grpc.so_reuseport": 0,  # or a second server would start on the same port, and take half of the calls
        "grpc.max_receive_message_length": MAX_TOTAL_BYTES,
        "grpc.max_connection_idle_ms": 1000 * idle_seconds,
        "grpc.server_handshake_timeout_ms": 1000 * handshake_seconds(options.timeout),
        "grpc.max_allowed_incoming_connections": min(max_connections(), 2**31 - 1),  # so that HTTP has files left
    }


def _tcp_address(host: str, port: int) -> str:
    """Given a name, gRPC is content with any one of its addresses, and it never says why a port failed."""
    family, *_, where = min(socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM))
    socket.create_server(where, family=family).close()
    return ("[{}]:{}" if family == socket.AF_INET6 else "{}:{}").format(*where)


def _listen(server: grpc.aio.Server, address: str, options: ServerOptions) -> None:
    if options.ssl_cert_file:
        files = options.ssl_key_file or options.ssl_cert_file, options.ssl_cert_file
        server.add_secure_port(address, grpc.ssl_server_credentials([tuple(Path(f).read_bytes() for f in files)]))
    else:
        server.add_insecure_port(address)


class _RequestInterceptor(grpc.aio.ServerInterceptor):  # type: ignore[misc]
    """Every method but health's needs a key. A refused call's message is never parsed."""

    def __init__(self, service: Service) -> None:
        self._service = service

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        method, metadata = handler_call_details.method, dict(handler_call_details.invocation_metadata)
        # gRPC serves the whole call in this task, so even one that reaches no handler gets its line.
        record, task = AccessLogEntry("grpc", method), asyncio.current_task()
        assert task
        task.add_done_callback(lambda _: record.close())
        scheme, _, token = metadata.get("authorization", "").partition(" ")
        keys = token.strip() if scheme.lower() == "bearer" else None, metadata.get("x-api-key")
        if not (method.startswith(f"/{HEALTH}/") or self._service.keys.authenticate(*keys)):
            return grpc.stream_stream_rpc_method_handler(_refuse)
        if (handler := await continuation(handler_call_details)) is None:
            record.status = "UNIMPLEMENTED"
        elif method.startswith(f"/{INFERENCE}/"):
            record.status, record.is_poll = "UNREAD", method.startswith(f"/{INFERENCE}/Get")
        else:
            record.is_poll = True
        return handler


async def _refuse(requests: Any, context: Context) -> None:
    code = grpc.StatusCode.UNAUTHENTICATED
    await abort(context, code, 'the API key is missing or wrong: send "authorization: Bearer KEY"')


class _Health:
    """It asks the service each time, so nothing has to tell it of a change."""

    def __init__(self, service: Service) -> None:
        self._service = service

    async def Check(self, request: Any, context: Context) -> Any:
        response = self._status(request.service)
        if response.status == response.SERVICE_UNKNOWN:
            await context.abort(grpc.StatusCode.NOT_FOUND, "unknown service")
        return response

    async def List(self, request: Any, context: Context) -> Any:
        return health_pb2.HealthListResponse(statuses={name: self._status(name) for name in ("", INFERENCE)})

    async def Watch(self, request: Any, context: Context) -> AsyncIterator[Any]:
        last = None
        while True:
            if (response := self._status(request.service)) != last:
                yield (last := response)
            await asyncio.sleep(WATCH_SECONDS)

    def _status(self, name: str) -> Any:
        known = "SERVING" if self._service.ready else "NOT_SERVING"
        return health_pb2.HealthCheckResponse(status=known if name in ("", INFERENCE) else "SERVICE_UNKNOWN")
