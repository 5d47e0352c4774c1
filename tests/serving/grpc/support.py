"""Both servers in this process, as `jinfer serve` runs them."""

import contextlib
import socket
from dataclasses import dataclass

import grpc
import pytest

import jinfer
from jinfer.engine.engine import Engine
from jinfer.frontend.input_processor import InputProcessor
from jinfer.options.chat import ChatOptions
from jinfer.options.sampling import Sampling
from jinfer.options.server import ServerOptions
from jinfer.serving.grpc.inference_pb2_grpc import InferenceStub
from jinfer.serving.http.sockets import listen
from jinfer.serving.launcher import run_servers
from jinfer.serving.service import Service


@dataclass
class Server:
    service: Service
    engine: Engine
    target: str
    channel: grpc.Channel
    client: jinfer.Client

    @property
    def stub(self):
        return InferenceStub(self.channel)

    def load(self, engine=None, sampling=None, **chat):
        self.service.set_ready(InputProcessor(engine or self.engine, ChatOptions().take(chat), sampling or Sampling()))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def running(engine, **options):
    """A server with no model loaded yet."""
    options = ServerOptions().take({"port": 0, "grpc_port": free_port()} | options)
    service = Service(options, "tiny")
    target = f"127.0.0.1:{options.grpc_port}"
    with (
        listen(options) as sockets,
        run_servers(service, sockets),
        grpc.insecure_channel(target) as channel,
        jinfer.Client(target, timeout=120) as client,
    ):
        yield Server(service, engine, target, channel, client)


@contextlib.contextmanager
def refused(code, words=""):
    with pytest.raises(grpc.RpcError) as caught:
        yield
    assert caught.value.code().name == code and words in caught.value.details()
