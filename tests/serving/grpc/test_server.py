"""Health, keys, TLS, ports, reflection and the stubs."""

import contextlib
import json
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import grpc
import pytest
from google.protobuf import descriptor_pb2, json_format
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

import jinfer
from jinfer.serving.grpc import inference_pb2 as pb
from tests.serving.grpc.support import free_port, refused, running
from tests.serving.http.support import HI, until

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[3]
SERVING = health_pb2.HealthCheckResponse.SERVING
NOT_SERVING = health_pb2.HealthCheckResponse.NOT_SERVING
SERVICE = pb.DESCRIPTOR.services_by_name["Inference"]


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not on PATH")


@pytest.fixture(scope="module")
def locked(llm):
    with running(llm._engine, api_key="one,two") as server:
        server.load()
        yield server


def test_health_follows_the_model(llm):
    with running(llm._engine) as server:
        health = health_pb2_grpc.HealthStub(server.channel)
        changes = health.Watch(health_pb2.HealthCheckRequest(service=SERVICE.full_name), timeout=60)
        assert next(changes).status == health.Check(health_pb2.HealthCheckRequest()).status == NOT_SERVING
        with refused("UNAVAILABLE", "Loading model"):
            server.client.chat(HI)
        server.load()
        assert next(changes).status == health.Check(health_pb2.HealthCheckRequest()).status == SERVING
        with refused("NOT_FOUND"):
            health.Check(health_pb2.HealthCheckRequest(service="other"))
        server.service.input_processor.engine = type("Ended", (), {"stopped": "the engine failed"})
        assert next(changes).status == NOT_SERVING
        with refused("UNAVAILABLE", "the engine failed"):
            server.client.tokenize("a")


def test_everything_but_health_needs_a_key(locked):
    for method in SERVICE.methods:
        request = getattr(pb, method.input_type.name)()
        for metadata in ([], [("authorization", "Bearer on")], [("authorization", "one")], [("x-api-key", "")]):
            with refused("UNAUTHENTICATED"):
                next(getattr(locked.stub, method.name)(request, metadata=metadata))
    with refused("UNAUTHENTICATED"):
        ProtoReflectionDescriptorDatabase(locked.channel).get_services()
    assert health_pb2_grpc.HealthStub(locked.channel).Check(health_pb2.HealthCheckRequest()).status == SERVING
    assert locked.stub.Tokenize(pb.TokenizeRequest(text="a"), metadata=[("x-api-key", "one")]).token_ids == [97]
    with jinfer.Client(locked.target, api_key="two") as client:
        assert client.tokenize("a") == [97]


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_a_second_server_cannot_share_the_port(server, host):
    with (
        pytest.raises(jinfer.JinferError, match=r"Address already in use; .*--grpc-port"),
        running(server.engine, host=host, grpc_port=server.service.options.grpc_port),
    ):
        pass


@pytest.fixture
def tls_files(tmp_path):
    key = tmp_path / "key.pem"
    certificate = tmp_path / "certificate.pem"
    making = (
        "req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=x -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run([program("openssl"), *making.split(), "-keyout", key, "-out", certificate], check=True)
    return key, certificate


def test_tls(llm, tls_files):
    key, certificate = tls_files
    with running(llm._engine, ssl_cert_file=certificate, ssl_key_file=key) as server:
        server.load()
        with jinfer.Client(server.target, tls=certificate.read_bytes()) as client:
            assert client.tokenize("a") == [97]
        for tls in (False, True):
            with jinfer.Client(server.target, tls=tls) as client, refused("UNAVAILABLE"):
                client.tokenize("a")


def test_unfinished_handshakes_are_closed(llm, tls_files):
    key, certificate = tls_files
    with running(llm._engine, port=free_port(), ssl_cert_file=certificate, ssl_key_file=key, timeout=1) as server:
        ports = server.service.options.port, server.service.options.grpc_port
        for connection in [socket.create_connection(("127.0.0.1", port), 30) for port in ports]:
            with connection, contextlib.suppress(ConnectionResetError):
                assert connection.recv(1) == b""


def test_an_idle_connection_is_closed_and_its_client_goes_on(llm):
    with running(llm._engine, timeout=1) as server:
        server.load()
        assert server.stub.Tokenize(pb.TokenizeRequest(text="a")).token_ids == [97]
        states = []
        server.channel.subscribe(states.append)
        until(lambda: grpc.ChannelConnectivity.IDLE in states)
        server.channel.unsubscribe(states.append)
        assert server.stub.Tokenize(pb.TokenizeRequest(text="b")).token_ids == [98]


def test_grpcurl_needs_nothing_but_reflection(locked, llm):
    def grpcurl(*words, request=None):
        data = ["-d", json.dumps(request)] if request else []
        command = [program("grpcurl"), "-plaintext", "-H", "authorization: Bearer one", *data, locked.target, *words]
        return subprocess.check_output(command, text=True, timeout=60)

    assert {"jinfer.v1.Inference", "grpc.health.v1.Health"} <= set(grpcurl("list").split())
    assert json.loads(grpcurl("grpc.health.v1.Health/Check")) == {"status": "SERVING"}
    sampling = {"temperature": 0, "max_tokens": 5, "ignore_eos": True}
    request = {"messages": HI, "sampling": sampling}
    expected = llm.chat(HI, **sampling).token_ids
    assert json_format.Parse(grpcurl("jinfer.v1.Inference/Chat", request=request), pb.Reply()).token_ids == expected
    deltas = json.loads("[" + grpcurl("jinfer.v1.Inference/ChatStream", request=request).replace("\n}\n{", "},{") + "]")
    assert [token for delta in deltas for token in json_format.ParseDict(delta, pb.Delta()).token_ids] == expected


def test_the_stubs_match_the_proto(tmp_path):
    """Descriptors are compared, since the stubs' text changes with every release of protoc."""
    command = [sys.executable, "-m", "grpc_tools.protoc", "-I.", f"-o{tmp_path / 'set'}", pb.DESCRIPTOR.name]
    subprocess.run(command, cwd=ROOT / "proto", check=True)
    [fresh] = descriptor_pb2.FileDescriptorSet.FromString((tmp_path / "set").read_bytes()).file
    for message in (part for whole in fresh.message_type for part in [whole, *whole.nested_type]):
        for field in message.field:
            field.ClearField("json_name")
    assert fresh == descriptor_pb2.FileDescriptorProto.FromString(pb.DESCRIPTOR.serialized_pb)
    stub = (ROOT / "jinfer/serving/grpc/inference_pb2_grpc.py").read_text()
    assert all(f"'/{SERVICE.full_name}/{method.name}'" in stub for method in SERVICE.methods)
