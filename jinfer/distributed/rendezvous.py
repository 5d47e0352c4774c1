"""Connects each follower to host 0, with a handshake in which both prove that they have the shared secret."""

import contextlib
import ipaddress
import logging
import socket
import time

from jinfer.distributed.secret import is_proof, new_nonce, prove
from jinfer.distributed.wire import Frame, encode, read
from jinfer.errors import JinferError, RequestError
from jinfer.options.hosts import HostOptions, split_address

log = logging.getLogger(__name__)

RENDEZVOUS_SECONDS = 300
HANDSHAKE_SECONDS = 5
RETRY_SECONDS = 0.1

_SAME_SECRET = "give every host the same --host-secret-file, or else the same API keys"


def connect_hosts(options: HostOptions, secret: bytes = b"") -> dict[int, socket.socket]:
    """Returns connections by host index: to every follower on host 0, and to host 0 on a follower.

    The secret may be empty only on loopback.
    """
    name, port = split_address(options.coordinator or "")
    try:
        family, *_, address = socket.getaddrinfo(name, port, type=socket.SOCK_STREAM)[0]
        ip = ipaddress.ip_address(address[0])
        if ip.is_unspecified:
            raise RequestError(f"--coordinator must name one address of host 0, not {name}")
        if not (secret or ip.is_loopback):
            raise RequestError(f"hosts on a network need a shared secret; {_SAME_SECRET}")
        if options.host_index:
            return {0: _join_leader((str(ip), port), options, secret)}
        with socket.create_server(address, family=family) as listener:
            if not ip.is_loopback:
                log.warning("what the hosts send each other is not encrypted; use them only on a trusted network")
            return _await_followers(listener, options, secret)
    except OSError as error:
        raise JinferError(f"--coordinator {options.coordinator}: {error.strerror or error}") from None


def _join_leader(address: tuple[str, int], options: HostOptions, secret: bytes) -> socket.socket:
    connection = _connect(address, options)
    connection.settimeout(RENDEZVOUS_SECONDS)  # Host 0 handles one handshake at a time.
    try:
        is_trusted = _follower_handshake(connection, options, secret)
    except (EOFError, OSError, ValueError):
        connection.close()
        raise JinferError(f"what listens at {options.coordinator} did not answer as host 0 would") from None
    if not is_trusted:
        connection.close()
        raise RequestError(f"host 0 at {options.coordinator} does not have this host's secret; {_SAME_SECRET}")
    return connection


def _connect(address: tuple[str, int], options: HostOptions) -> socket.socket:
    log.info("connecting to host 0 at %s", options.coordinator)
    deadline = time.monotonic() + RENDEZVOUS_SECONDS
    while True:
        try:
            return socket.create_connection(address, HANDSHAKE_SECONDS)
        except OSError as error:
            if time.monotonic() > deadline:
                cause = f"within {RENDEZVOUS_SECONDS} s ({error.strerror or error})"
                raise JinferError(f"host 0 did not answer at {options.coordinator} {cause}") from None
        time.sleep(RETRY_SECONDS)


def _follower_handshake(connection: socket.socket, options: HostOptions, secret: bytes) -> bool:
    """Runs a follower's half of the handshake, and returns whether host 0 has the secret."""
    hello = [options.host_index, options.host_count, new_nonce()]
    connection.sendall(encode(Frame("jinfer", hello)))
    leader_nonce = read(connection, max_array_bytes=0).body
    transcript: list[object] = [*hello, leader_nonce]
    connection.sendall(encode(Frame("proof", prove(secret, "follower", transcript))))
    leader_proof = read(connection, max_array_bytes=0).body
    return is_proof(leader_proof, secret, "leader", transcript)


def _leader_handshake(connection: socket.socket, hello: list[object], secret: bytes) -> bool:
    """Runs host 0's half of the handshake, and returns whether the follower has the secret.

    The follower proves it first, so that a stranger gets nothing to test guesses against.
    """
    nonce = new_nonce()
    connection.sendall(encode(Frame("challenge", nonce)))
    transcript = [*hello, nonce]
    follower_proof = read(connection, max_array_bytes=0).body
    is_trusted = is_proof(follower_proof, secret, "follower", transcript)
    leader_proof = prove(secret, "leader", transcript) if is_trusted else None
    connection.sendall(encode(Frame("proof", leader_proof)))
    return is_trusted


def _await_followers(listener: socket.socket, options: HostOptions, secret: bytes) -> dict[int, socket.socket]:
    log.info("waiting at %s for the other hosts", options.coordinator)
    deadline = time.monotonic() + RENDEZVOUS_SECONDS
    count = options.host_count
    followers: dict[int, socket.socket] = {}
    accepted: list[socket.socket] = []  # This includes a follower that is refused, which must learn why.
    try:
        while len(followers) < count - 1:
            if time.monotonic() > deadline:
                missing = [f"host {index}" for index in range(1, count) if index not in followers]
                raise JinferError(f"{' and '.join(missing)} did not come within {RENDEZVOUS_SECONDS} s")
            follower = _accept_follower(listener, secret)
            if follower:
                connection, index, their_count = follower
                accepted.append(connection)
                if their_count != count:
                    raise RequestError(f"host {index} has --host-count {their_count}, and host 0 has {count}")
                if index in followers:
                    raise RequestError(f"two hosts have --host-index {index}")
                followers[index] = connection
            _broadcast(accepted, Frame("alive"))
    except BaseException as error:
        reason = None if isinstance(error, KeyboardInterrupt) else str(error)
        _broadcast(accepted, Frame("end", reason))
        for connection in accepted:
            connection.close()
        raise
    return dict(sorted(followers.items()))


def _accept_follower(listener: socket.socket, secret: bytes) -> tuple[socket.socket, int, int] | None:
    """Waits a second for a follower, and returns its connection, index and host count. Strangers are dropped."""
    listener.settimeout(1)
    try:
        connection, address = listener.accept()
    except TimeoutError:
        return None
    connection.settimeout(HANDSHAKE_SECONDS)
    with contextlib.suppress(EOFError, OSError, ValueError):
        match read(connection, max_array_bytes=0):
            case Frame("jinfer", [int(index), int(count), str(nonce)]) if 0 < index < count:
                if _leader_handshake(connection, [index, count, nonce], secret):
                    return connection, index, count
    log.warning("a client at %s is not a jinfer host with the same secret, and is ignored", address[0])
    connection.close()
    return None


def _broadcast(connections: list[socket.socket], frame: Frame) -> None:
    for connection in connections:
        with contextlib.suppress(OSError):  # The transport will report a broken connection.
            connection.sendall(encode(frame))
