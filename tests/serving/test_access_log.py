"""The log's line for each request."""

import logging

import grpc
import pytest

import jinfer
from jinfer.errors import UnavailableError
from tests.serving.grpc.support import free_port, refused
from tests.serving.http.support import PATHS, asking, running, until

pytestmark = pytest.mark.slow

SECRET = "marzipan"
KEY = "skeleton"
SAMPLING = {"max_tokens": 5, "ignore_eos": True}


@pytest.fixture(scope="module")
def _server(llm):
    with running(llm._engine, grpc_port=free_port(), api_key=KEY) as server:
        server.target = f"127.0.0.1:{server.service.options.grpc_port}"
        server.http.headers["x-api-key"] = KEY
        with jinfer.Client(server.target, api_key=KEY, timeout=120) as server.grpc:
            yield server


@pytest.fixture
def server(_server):
    _server.load()
    return _server


@pytest.fixture
def line(caplog):
    """Gives the fields of the one line that the last request has left."""
    caplog.set_level(logging.INFO, "jinfer")

    def take():
        [text] = until(lambda: [each.getMessage() for each in caplog.records if each.name.startswith("jinfer")])
        caplog.clear()
        assert text.isascii() and text.isprintable() and SECRET not in text and KEY not in text
        first, *pairs = text.split(" ")
        fields = dict(pair.split("=") for pair in pairs)
        assert first == "request" and len(fields) == len(pairs) and int(fields["total_ms"]) >= 0
        return fields

    return take


def test_a_reply_has_its_outcome_and_timings(server, line):
    def check(protocol, route, status):
        expected = {"protocol": protocol, "route": route, "client": "127.0.0.1", "status": status, "finish": "length"}
        fields = line()
        assert fields.items() >= (expected | {"predicted_n": "5"}).items()
        assert int(fields["prompt_ms"]) + int(fields["predicted_ms"]) <= int(fields["total_ms"]) + 1
        return fields

    for stream in (False, True):
        for path in PATHS:
            server.post(f"{path}?{SECRET}", **asking(path, SECRET), **SAMPLING, stream=stream).raise_for_status()
            check("http", path, "200")
    reply = server.grpc.generate(SECRET * 9, **SAMPLING)
    assert check("grpc", "/jinfer.v1.Inference/Generate", "OK")["prompt_tokens"] == str(reply.usage.prompt_tokens)
    *_, last = server.grpc.stream(SECRET * 9, **SAMPLING)
    assert check("grpc", "/jinfer.v1.Inference/GenerateStream", "OK")["cache_n"] == str(last.usage.cached_tokens) != "0"


def test_errors_are_named_without_their_messages(server, line):
    assert SECRET in server.post("/completion", prompt="a", temperature=SECRET).text
    assert line().items() >= {"status": "400", "error": "invalid_request_error"}.items()
    server.http.get("/props", headers={"x-api-key": SECRET})
    assert line()["status"] == "401"
    with refused("INVALID_ARGUMENT"):
        server.grpc.generate("a", grammar=SECRET)
    assert line()["status"] == "INVALID_ARGUMENT"
    with jinfer.Client(server.target, api_key=SECRET) as client, refused("UNAUTHENTICATED"):
        client.statistics()
    assert line()["status"] == "UNAUTHENTICATED"
    with grpc.insecure_channel(server.target) as channel, pytest.raises(grpc.RpcError):
        channel.unary_unary("/jinfer.v1.Inference/Generate")(b"\xff", metadata=[("x-api-key", KEY)])
    assert line()["status"] == "UNREAD"
    server.script("some", failure=UnavailableError("gone"))
    assert server.post("/completion", prompt="a", stream=True).status_code == 200
    assert line().items() >= {"status": "503", "predicted_n": "4"}.items()


def test_a_hang_up(server, line):
    server.script("some", failure=object())  # an event that nobody waits for, so the reply never ends
    with server.http.stream("POST", "/completion", json={"prompt": "a", "stream": True}) as response:
        next(response.iter_lines())
    fields = line()
    assert fields["status"] == "499" and "finish" not in fields
    call = server.grpc.stream("a")
    next(call)
    call.cancel()
    assert line()["status"] == "CANCELLED"


def test_a_route_cannot_forge_a_line_or_a_field(server, line):
    server.http.get("/a%0Arequest%20status=200%1B[2J%E2%80%A8" + "b" * 5000)
    fields = line()
    assert fields["status"] == "404" and fields["route"].startswith("/a%0Arequest%20status%3D200")
    assert len(fields["route"]) < 200
    with grpc.insecure_channel(server.target) as channel, refused("UNIMPLEMENTED"):
        channel.unary_unary("/a status=OK")(b"", metadata=[("x-api-key", KEY)])
    assert line()["status"] == "UNIMPLEMENTED"


def test_polls_are_details(server, line, caplog):
    server.http.get("/health"), server.http.get("/slots"), server.grpc.statistics(), server.grpc.tokenize("a")
    assert line()["route"] == "/jinfer.v1.Inference/Tokenize"
    caplog.set_level(logging.DEBUG, "jinfer")
    server.http.get("/health")
    assert line().items() >= {"method": "GET", "route": "/health", "status": "200"}.items()
