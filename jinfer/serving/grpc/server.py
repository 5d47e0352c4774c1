"""Starts the gRPC server, with its ports, its check of API keys, and the health and reflection services."""

import asyncio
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
from jinfer.serving.http.sockets import failure_cause, grpc_socket, resolve
from jinfer.serving.limits import MAX_TOTAL_BYTES
from jinfer.serving.service import Service

INFERENCE = inference_pb2.DESCRIPTOR.services_by_name["Inference"].full_name
HEALTH = health_pb2.DESCRIPTOR.services_by_name["Health"].full_name
WATCH_SECONDS = 0.1
_IDLE_SECONDS = 60  # a client connects again by itself


async def start(service: Service) -> grpc.aio.Server:
    """Listens on --grpc-port. Until the model has loaded, health is NOT_SERVING and calls are UNAVAILABLE."""
    options = service.options
    channel_options = list(_channel_options(options).items())
    server = grpc.aio.server(interceptors=[_RequestInterceptor(service)], options=channel_options)
    inference_pb2_grpc.add_InferenceServicer_to_server(Inference(service), server)
    health_pb2_grpc.add_HealthServicer_to_server(_Health(service), server)
    reflection.enable_server_reflection([INFERENCE, HEALTH, reflection.SERVICE_NAME], server)
    path = grpc_socket(options)
    hosts = [path] if path else [host for host in dict.fromkeys(options.host) if not host.endswith(".sock")]
    for host in hosts:
        try:
            _listen(server, path or _tcp_address(host, options.grpc_port), options)
        except (OSError, RuntimeError) as error:
            where = path or f"{host} port {options.grpc_port}"
            advice = "turn it off with --grpc-port 0" if path else "choose another with --grpc-port, or 0 for none"
            raise JinferError(f"cannot listen for gRPC on {where}: {failure_cause(error)}; {advice}") from None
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
    """Resolves a host and tries its port, since gRPC takes any address of a name, and never says why a port failed."""
    family, socket_address = resolve(host, port)
    socket.create_server(socket_address, family=family).close()
    return ("[{}]:{}" if family == socket.AF_INET6 else "{}:{}").format(*socket_address)


def _listen(server: grpc.aio.Server, address: str, options: ServerOptions) -> None:
    if options.ssl_cert_file:
        key = Path(options.ssl_key_file or options.ssl_cert_file).read_bytes()
        certificate = Path(options.ssl_cert_file).read_bytes()
        server.add_secure_port(address, grpc.ssl_server_credentials([(key, certificate)]))
    else:
        server.add_insecure_port(address)


class _RequestInterceptor(grpc.aio.ServerInterceptor):  # type: ignore[misc]
    """Logs each call, and checks its key unless it is a health check. A refused call's message is never parsed."""

    def __init__(self, service: Service) -> None:
        self._service = service

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        method = handler_call_details.method
        metadata = dict(handler_call_details.invocation_metadata)
        # gRPC serves the whole call in this task, so even one that reaches no handler gets its line.
        entry = AccessLogEntry("grpc", method)
        task = asyncio.current_task()
        assert task
        task.add_done_callback(lambda _: entry.close())
        scheme, _, token = metadata.get("authorization", "").partition(" ")
        bearer = token.strip() if scheme.lower() == "bearer" else None
        is_public = method.startswith(f"/{HEALTH}/")
        if not is_public and not self._service.keys.authenticate(bearer, metadata.get("x-api-key")):
            return grpc.stream_stream_rpc_method_handler(_refuse)
        handler = await continuation(handler_call_details)
        if handler is None:
            entry.status = "UNIMPLEMENTED"
        elif method.startswith(f"/{INFERENCE}/"):
            entry.status = "UNREAD"
            entry.is_poll = method.startswith(f"/{INFERENCE}/Get")
        else:
            entry.is_poll = True
        return handler


async def _refuse(requests: Any, context: Context) -> None:
    code = grpc.StatusCode.UNAUTHENTICATED
    await abort(context, code, 'the API key is missing or wrong: send "authorization: Bearer KEY"')


class _Health:
    """The standard health service. It asks `Service` each time, so nothing has to tell it of a change."""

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
            response = self._status(request.service)
            if response != last:
                last = response
                yield response
            await asyncio.sleep(WATCH_SECONDS)

    def _status(self, name: str) -> Any:
        known = "SERVING" if self._service.ready else "NOT_SERVING"
        return health_pb2.HealthCheckResponse(status=known if name in ("", INFERENCE) else "SERVICE_UNKNOWN")
