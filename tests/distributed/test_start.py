"""The transport and the checks that run over it, with threads for hosts."""

import contextlib
import ipaddress
import queue
import socket
import struct
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from jinfer.distributed import rendezvous, transport, wire
from jinfer.distributed.consistency import require_same, shared_options
from jinfer.distributed.machine import check_device_names
from jinfer.distributed.rendezvous import connect_hosts
from jinfer.distributed.replicator import CallReplicator
from jinfer.distributed.secret import read_secret
from jinfer.distributed.transport import Transport
from jinfer.distributed.wire import Frame, encode, read
from jinfer.errors import JinferError, RequestError, UnavailableError
from jinfer.options.devices import DeviceOptions
from jinfer.options.engine import EngineOptions
from jinfer.options.hosts import HostOptions, split_address
from jinfer.options.model import ModelOptions
from jinfer.options.server import ServerOptions
from jinfer.serving.auth import ApiKeys
from jinfer.weights.fingerprint import whole_fingerprint
from jinfer.weights.header import read_header
from tests.distributed.support import free_address


@pytest.fixture
def threads(monkeypatch):
    monkeypatch.setattr(rendezvous, "RETRY_SECONDS", 0.005)
    monkeypatch.setattr(transport, "SHUTDOWN_SECONDS", 0)
    with ThreadPoolExecutor(4) as threads:
        yield threads


@contextlib.contextmanager
def connected(threads, count):
    """Gives each host's transport, and a queue with how each was ended."""
    address = free_address()
    ends = [queue.SimpleQueue() for _ in range(count)]
    options = [HostOptions(address, count, index) for index in range(count)]
    connections = list(threads.map(connect_hosts, options))
    transports = [Transport(*each, end.put) for *each, end in zip(options, connections, ends, strict=True)]
    try:
        yield transports, ends, connections
    finally:
        transports[0].end(None)
        for connection in (connection for own in connections for connection in own.values()):
            connection.close()


def received(data):
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            theirs.sendall(data)
        return read(ours)


def test_arrays_arrive_as_they_were():
    arrays = [np.array(True), np.zeros((0, 3), np.int32), np.arange(6, dtype=np.float32).reshape(2, 3).T]
    kind, body, got = received(encode(Frame("call", [1, None], arrays)))
    assert (kind, body) == ("call", [1, None])
    for ours, theirs in zip(arrays, got, strict=True):
        np.testing.assert_array_equal(theirs, ours, strict=True)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b'["call",0,[["float32",[65536,65536]]]]', "the limit is 1,073,741,824"),
        (b'["call",0,[["object",[1]]]]', "malformed"),
        (b"7", "malformed"),
        (b"[", "Expecting value"),
    ],
)
def test_what_is_no_message_is_refused(text, cause):
    with pytest.raises(ValueError, match=cause):
        received(struct.pack("<I", len(text)) + text)


def test_a_message_past_the_limit_is_neither_sent_nor_read():
    with pytest.raises(ValueError, match="the limit is 1,048,576"):
        encode(Frame("call", "x" * wire.MAX_HEADER_BYTES))
    with pytest.raises(ValueError, match="the limit is 1,048,576"):
        received(b"GET / HTTP/1.1\r\n")


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"host_count": 2}, "go together"),
        ({"coordinator": "127.0.0.1:7000"}, "go together"),
        ({"coordinator": "127.0.0.1:7000", "host_count": 2, "host_index": 2}, "must be below --host-count"),
        ({"coordinator": "127.0.0.1", "host_count": 2}, "ADDRESS:PORT"),
        ({"coordinator": "127.0.0.1:0", "host_count": 2}, "ADDRESS:PORT"),
    ],
)
def test_flags_that_do_not_fit_together(keywords, cause):
    with pytest.raises(RequestError, match=cause):
        HostOptions().take(keywords)


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"device": "CPU0,2:CPU0"}, "the last host is 1"),
        ({"device": "CPU0,01:00.0"}, "no device of host 1"),
        ({"split_mode": "none"}, "nothing for the other hosts"),
    ],
)
def test_devices_that_do_not_fit_the_hosts(keywords, cause):
    with pytest.raises(RequestError, match=cause):
        check_device_names(DeviceOptions().take(keywords), 2)


@pytest.mark.parametrize(("index", "cause"), [(0, "host 1 and host 2 did not come"), (2, "host 0 did not answer")])
def test_a_host_that_never_comes(monkeypatch, index, cause):
    monkeypatch.setattr(rendezvous, "RENDEZVOUS_SECONDS", 0)
    with pytest.raises(JinferError, match=f"{cause} .*within 0 s"):
        connect_hosts(HostOptions(free_address(), 3, index))


@pytest.mark.parametrize(
    ("followers", "cause"),
    [([(2, 1)], "host 1 has --host-count 2, and host 0 has 3"), ([(3, 1), (3, 1)], "two hosts have --host-index 1")],
)
def test_all_followers_learn_why_they_are_refused(threads, followers, cause):
    address = free_address()
    ends = queue.SimpleQueue()
    first = threads.submit(connect_hosts, HostOptions(address, 3, 0))
    with contextlib.ExitStack() as stack:
        for options in (HostOptions(address, *follower) for follower in followers):
            Transport(options, {0: stack.enter_context(connect_hosts(options)[0])}, ends.put)
        assert [str(first.exception(60)), *(ends.get(timeout=60) for _ in followers)] == [cause] * (1 + len(followers))


def test_a_stray_client_is_ignored(threads):
    address = free_address()
    first = threads.submit(connect_hosts, HostOptions(address, 3, 0))
    with connect_hosts(HostOptions(address, 3, 2))[0], socket.create_connection(split_address(address)) as stray:
        stray.sendall(b"GET / HTTP/1.1\r\n\r\n")
        with connect_hosts(HostOptions(address, 3, 1))[0], first.result(60)[1], first.result()[2]:
            assert list(first.result()) == [1, 2]


@pytest.mark.parametrize("wrong", [b"", b"other"])
def test_only_a_follower_with_the_secret_joins(threads, wrong):
    address = free_address()
    first = threads.submit(connect_hosts, HostOptions(address, 2, 0), b"secret")
    with pytest.raises(RequestError, match="does not have this host's secret"):
        connect_hosts(HostOptions(address, 3, 1), wrong)  # not even its wrong count disturbs host 0
    with connect_hosts(HostOptions(address, 2, 1), b"secret")[0] as follower, first.result(60)[1] as joined:
        assert joined.getpeername() == follower.getsockname()


def test_a_follower_neither_sends_the_secret_nor_trusts_an_echo(threads):
    address = free_address()
    proofs = []
    with socket.create_server(split_address(address)) as listener:
        for _ in range(2):
            follower = threads.submit(connect_hosts, HostOptions(address, 2, 1), b"secret")
            with listener.accept()[0] as connection:
                greeting = read(connection)
                connection.sendall(encode(Frame("challenge", "the same each time")))
                proofs.append(encode(read(connection)))
                connection.sendall(proofs[-1])
                assert "does not have this host's secret" in str(follower.exception(60))
            assert b"secret" not in encode(greeting) + proofs[-1]
    assert proofs[0] != proofs[1]


@pytest.mark.parametrize("index", [0, 1])
def test_hosts_on_a_network_need_a_secret(monkeypatch, index):
    monkeypatch.setattr(ipaddress.IPv4Address, "is_loopback", False)
    with pytest.raises(RequestError, match="need a shared secret"):
        connect_hosts(HostOptions(free_address(), 2, index))


def test_the_secret_is_a_file_or_all_the_keys(tmp_path):
    def secret(*keys, path=None):
        return read_secret(HostOptions(host_secret_file=path), ApiKeys(ServerOptions(api_key=keys)).joint_secret)

    assert secret("a", "b") == secret("b", "a") != secret("a") != secret() == b""
    path = tmp_path / "secret"
    path.write_text("text\n")
    assert secret("a", path=str(path)) == b"text"
    path.write_text("\n")
    with pytest.raises(RequestError, match="holds no secret"):
        secret("a", path=str(path))


def test_every_host_names_the_option_that_differs(threads):
    def start(host):
        model = ModelOptions(model=f"{host.index}.gguf", threads=host.index)
        with pytest.raises(RequestError, match="--ctx-size is unset on host 0, but 64 on host 2"):
            require_same(host, shared_options(model, EngineOptions(ctx_size=64 if host.index == 2 else None)))

    with connected(threads, 3) as (transports, _, _):
        list(threads.map(start, transports))


def test_a_copy_has_the_same_fingerprint_and_other_weights_have_not(tiny_file, tmp_path):
    header = read_header(tiny_file("qwen3"))
    data = bytearray(header.path.read_bytes())
    copy = tmp_path / "copy.gguf"
    copy.write_bytes(data)
    assert whole_fingerprint(read_header(copy)) == whole_fingerprint(header)
    tensor = header.tensors["blk.1.ffn_up.weight"]
    data[tensor.offset + tensor.nbytes // 4] ^= 1  # between the samples of a saved conversation's fingerprint
    copy.write_bytes(data)
    assert whole_fingerprint(read_header(copy)) != whole_fingerprint(header)


def test_a_death_reaches_the_hosts_that_are_not_connected_to_it(threads):
    with connected(threads, 3) as (transports, ends, connections):
        waiting = threads.submit(transports[0].receive, 2)
        connections[2][0].shutdown(socket.SHUT_RDWR)
        assert all(end.get(timeout=60).startswith("host 2 (127.0.0.1) has died") for end in ends[:2])
        assert isinstance(waiting.exception(60), UnavailableError)


def test_silence_is_a_death(threads, monkeypatch):
    monkeypatch.setattr(transport, "SILENCE_SECONDS", 0.05)
    address = free_address()
    ends = queue.SimpleQueue()
    first, silent = threads.map(connect_hosts, [HostOptions(address, 2, index) for index in range(2)])
    with first[1], silent[0]:
        Transport(HostOptions(address, 2, 0), first, ends.put)
        assert ends.get(timeout=60) == "host 1 (127.0.0.1) has been silent for 0.05 s"


def test_a_follower_keeps_an_array_for_as_long_as_host_0_does(threads):
    class Result:
        def __init__(self, leaves):
            self.value = sum(getattr(leaf, "value", leaf) for leaf in leaves)

        def block_until_ready(self):
            return self.value

    def remembered(leaves):
        result = Result(leaves)
        alive.add(result)
        return result

    with connected(threads, 2) as (transports, _, _):
        alive = weakref.WeakSet()
        first, follower = map(CallReplicator, transports)
        add = first.replicate(Result, frozenset([1]))
        follower.replicate(remembered, frozenset([1]))
        threads.submit(follower.follow)
        first.lead()
        kept = total = add([np.int32(1)])
        for _ in range(20):
            total = add([total, np.int32(2)])
        assert (first.fetch(total), first.fetch(kept), len(alive)) == (41, 1, 2)
