"""Clients that wait, hang up and crowd in, on the real engine."""

import asyncio
import gc
import json
import socket
import sys
import threading

import httpx
import openai
import psutil
import pytest

from jinfer.engine.request import TokenEvent
from jinfer.executor.model_runner import ModelRunner
from jinfer.frontend.output_processor import OutputProcessor
from tests.serving.http.support import HI, running, until

ENDLESS = {"ignore_eos": True, "temperature": 0, "cache_prompt": False}


class Stepper:
    """Holds the engine before each step until it is let go, and keeps what was submitted with its events."""

    def __init__(self, engine, monkeypatch):
        self.submitted = []
        self.arrivals = 0
        self._free = False
        self._passes = threading.Semaphore(0)
        self._engine = engine
        forward = ModelRunner.forward
        submit = engine.submit

        def held(*arguments):
            self.arrivals += 1
            assert self._free or self._passes.acquire(timeout=120)
            return forward(*arguments)

        def spied(request, deliver):
            seen = []
            sequence = submit(request, lambda event: (seen.append(event), deliver(event)))
            self.submitted.append((sequence, seen))
            return sequence

        monkeypatch.setattr(ModelRunner, "forward", held)
        monkeypatch.setattr(engine, "submit", spied)

    def step(self):
        before = until(lambda: self.arrivals)
        self._passes.release()
        until(lambda: self.arrivals > before or is_idle(self._engine))

    def free(self):
        self._free = True
        self._passes.release()


@pytest.fixture
def stepper(engine, monkeypatch):
    until(lambda: is_idle(engine))
    stepper = Stepper(engine, monkeypatch)
    yield stepper
    stepper.free()
    until(lambda: is_idle(engine))


def is_idle(engine):
    statistics = engine.statistics()
    return not (statistics.running or statistics.queued or statistics.pages_in_use)


def connect(server):
    return socket.create_connection(("127.0.0.1", httpx.URL(server.url).port), timeout=120)


def send(server, path, missing=0, **body):
    data = json.dumps(body).encode()
    connection = connect(server)
    head = f"POST {path} HTTP/1.1\r\nHost: a\r\nConnection: close\r\nContent-Length: {len(data) + missing}\r\n\r\n"
    connection.sendall(head.encode() + data)
    return connection


def read_all(connection):
    with connection, connection.makefile("rb") as file:
        return file.read()


def submit(server, stepper, path="/completion", **body):
    count = len(stepper.submitted)
    connection = send(server, path, **body)
    until(lambda: len(stepper.submitted) > count)
    return connection


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("phase", ["queued", "prefill", "decode"])
def test_a_hang_up_stops_its_request_within_a_step_and_no_other(server, stepper, llm, phase, stream):
    others = [
        submit(server, stepper, prompt=[i], n_predict=12, return_tokens=True, **ENDLESS)
        for i in range(4 if phase == "queued" else 1)
    ]
    leaving = submit(server, stepper, prompt=[9] * (4000 if phase == "prefill" else 3), stream=stream, **ENDLESS)
    sequence, seen = stepper.submitted[-1]
    for _ in range(3):
        stepper.step()
    assert phase == ("decode" if any(isinstance(e, TokenEvent) for e in seen) else "prefill" if seen else "queued")

    leaving.close()
    until(lambda: sequence.cancelled)
    count = len(seen)
    stepper.free()
    for index, other in enumerate(others):
        reply = json.loads(read_all(other).partition(b"\r\n\r\n")[2])
        assert reply["tokens"] == llm.generate([index], max_tokens=12, **ENDLESS).token_ids
    assert len(seen) <= count + (phase != "queued")


@pytest.mark.slow
def test_a_full_server_keeps_its_queue_alive_and_refuses_more(server, stepper, engine, monkeypatch):
    monkeypatch.setattr(engine, "max_queue", 1)
    busy = [submit(server, stepper, prompt=[i], n_predict=5, **ENDLESS) for i in range(4)]
    waiting = submit(server, stepper, "/v1/messages", messages=HI, max_tokens=2, stream=True)
    stepper.step()
    stepper.step()
    assert [slot["is_processing"] for slot in server.http.get("/slots").json()] == [True] * 4
    assert server.http.get("/slots?fail_on_no_slot=1").status_code == 503
    for stream in (False, True):
        with pytest.raises(openai.RateLimitError) as refusal:
            server.ask("chat", stream)
        assert refusal.value.response.headers["retry-after"] == "1"
    heard = b""
    while b"\r\n:\n\n" not in heard:
        heard += waiting.recv(4096)
    assert heard.startswith(b"HTTP/1.1 200") and b"data:" not in heard
    stepper.free()
    assert b"message_stop" in read_all(waiting) and all(b'"stop":true' in read_all(each) for each in busy)
    assert server.http.get("/slots?fail_on_no_slot=1").status_code == 200


def test_rendering_does_not_hold_up_other_requests(server, monkeypatch):
    entered = threading.Event()
    done = threading.Event()
    monkeypatch.setattr(server.service.input_processor, "render", lambda chat: entered.set() or str(done.wait(60)))
    slow = send(server, "/apply-template", messages=HI)
    assert entered.wait(60) and server.http.get("/health").is_success
    done.set()
    assert read_all(slow).endswith(b'{"prompt":"True"}')


@pytest.mark.slow
def test_a_client_that_stalls_is_dropped(engine, stepper):
    with running(engine, timeout=1) as server:
        server.load()
        silent = connect(server)
        halfway = connect(server)
        halfway.sendall(b"POST /completion HTTP/1.1\r\nHost")
        with submit(server, stepper, prompt="a", n_probs=100, stream=True, **ENDLESS) as reader:
            reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            for _ in range(40):  # more than the reader's buffer holds
                stepper.step()
            assert read_all(send(server, "/tokenize", missing=5)).startswith(b"HTTP/1.1 408")
            if sys.platform == "linux":
                until(lambda: stepper.submitted[0][0].cancelled)
        assert read_all(silent) == read_all(halfway) == b""


def test_a_stalled_upload_does_not_spoil_the_end(engine, monkeypatch, caplog):
    monkeypatch.setattr("jinfer.serving.http.connection.GRACE_SECONDS", 0)
    with running(engine) as server:
        server.load()
        stalled = send(server, "/tokenize", missing=5)
        assert server.http.get("/health").is_success
    assert read_all(stalled) == b"" and not [record for record in caplog.records if record.exc_info]


@pytest.mark.slow
def test_200_clients_of_which_a_third_hang_up(server, engine, llm, monkeypatch, caplog):
    monkeypatch.setattr(engine, "max_queue", 100)
    options = {"temperature": 0, "ignore_eos": True}
    chats = [[{"role": "user", "content": f"client {number}"}] for number in range(10)]
    expected = [llm.chat(chat, max_tokens=8, **options).text for chat in chats]

    async def client(api, number):
        request = {"model": "m", "messages": chats[number % 10], "stream": number % 2 == 0, "extra_body": options}
        try:
            async with asyncio.timeout(number / 200 if number % 3 == 0 else None):
                result = await api.chat.completions.create(**request, max_tokens=8 if number % 3 else 8000)
                if not request["stream"]:
                    return result.choices[0].message.content == expected[number % 10]
                return (
                    "".join([chunk.choices[0].delta.content or "" async for chunk in result]) == expected[number % 10]
                )
        except (TimeoutError, openai.RateLimitError) as error:
            return type(error)

    async def crowd():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as api:
            return await asyncio.gather(*(client(api, number) for number in range(200)))

    def output_processors():
        gc.collect()
        return sum(type(each) is OutputProcessor for each in gc.get_objects())

    before = output_processors()
    descriptors = psutil.Process().num_fds()
    outcomes = asyncio.run(crowd())
    staying = [outcome for number, outcome in enumerate(outcomes) if number % 3]
    assert set(staying) <= {True, openai.RateLimitError} and staying.count(True) >= 30 and TimeoutError in outcomes
    until(lambda: is_idle(engine) and output_processors() <= before and psutil.Process().num_fds() <= descriptors)
    assert not [record for record in caplog.records if record.levelname == "ERROR"]
