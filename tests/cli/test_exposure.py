"""A server is never more open than its flags and variables ask."""

import ipaddress
import socket

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from jinfer.cli import serve
from jinfer.errors import RequestError
from jinfer.options.server import ServerOptions
from jinfer.serving.http.sockets import listen
from jinfer.serving.launcher import run_servers
from jinfer.serving.service import Service
from tests.distributed.support import free_address


@pytest.mark.parametrize("variable", ["LLAMA_API_KEY", "LLAMA_ARG_API_KEY_FILE"])
def test_an_empty_key_is_refused_unless_on_loopback(monkeypatch, variable):
    monkeypatch.setenv(variable, "")
    keyless = Service(ServerOptions(port=0), "tiny")
    with listen(keyless.options) as sockets:
        serve._check_exposure(keyless, sockets)
        monkeypatch.setattr(ipaddress.IPv4Address, "is_loopback", False)
        serve._check_exposure(Service(ServerOptions(api_key=("another",)), "tiny"), sockets)
    with pytest.raises(RequestError, match=f"{variable} is empty"):
        serve._serve(keyless, None, None, None)


def test_unix_sockets_alone_open_no_tcp_port(tmp_path):
    port = int(free_address().rpartition(":")[2])
    options = ServerOptions(host=(str(tmp_path / "x.sock"),), grpc_port=port)
    with listen(options) as sockets, run_servers(Service(options, "tiny"), sockets):
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", port))
        with grpc.insecure_channel(f"unix:{tmp_path}/x.grpc.sock") as channel:
            response = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=60)
        assert response.status == response.NOT_SERVING
    assert not list(tmp_path.iterdir())
