"""Each follower connects to the first host, says who it is, and both prove that they have the shared secret."""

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

MEETING_SECONDS = 300
GREETING_SECONDS = 5
RETRY_SECONDS = 0.1

_SAME_SECRET = "give every host the same --host-secret-file, or else the same API keys"


def meet(options: HostOptions, secret: bytes = b"") -> dict[int, socket.socket]:
    """A connection to each follower, or the one to the first host. Only on loopback may the secret be empty."""
    name, port = split_address(options.coordinator or "")
    try:
        family, *_, address = socket.getaddrinfo(name, port, type=socket.SOCK_STREAM)[0]
        if (place := ipaddress.ip_address(address[0])).is_unspecified:
            raise RequestError(f"--coordinator must name one address of host 0, not {name}")
        if not (secret or place.is_loopback):
            raise RequestError(f"hosts on a network need a shared secret; {_SAME_SECRET}")
        if options.host_index:
            return {0: _call((str(place), port), options, secret)}
        with socket.create_server(address, family=family) as listener:
            if not place.is_loopback:
                log.warning("what the hosts send each other is not encrypted; use them only on a trusted network")
            return _await_followers(listener, options, secret)
    except OSError as error:
        raise JinferError(f"--coordinator {options.coordinator}: {error.strerror or error}") from None


def _call(address: tuple[str, int], options: HostOptions, secret: bytes) -> socket.socket:
    connection = _connect(address, options)
    connection.settimeout(MEETING_SECONDS)  # host 0 greets its callers one at a time
    try:
        is_trusted = _introduce(connection, options, secret)
    except (EOFError, OSError, ValueError):
        connection.close()
        raise JinferError(f"what listens at {options.coordinator} did not answer as host 0 would") from None
    if not is_trusted:
        connection.close()
        raise RequestError(f"host 0 at {options.coordinator} does not have this host's secret; {_SAME_SECRET}")
    return connection


def _connect(address: tuple[str, int], options: HostOptions) -> socket.socket:
    log.info("calling host 0 at %s", options.coordinator)
    deadline = time.monotonic() + MEETING_SECONDS
    while True:
        try:
            return socket.create_connection(address, GREETING_SECONDS)
        except OSError as error:
            if time.monotonic() > deadline:
                cause = f"within {MEETING_SECONDS} s ({error.strerror or error})"
                raise JinferError(f"host 0 did not answer at {options.coordinator} {cause}") from None
        time.sleep(RETRY_SECONDS)


def _introduce(connection: socket.socket, options: HostOptions, secret: bytes) -> bool:
    """Runs a follower's half of the handshake, and returns whether host 0 has proved itself."""
    greeting = [options.host_index, options.host_count, new_nonce()]
    connection.sendall(encode(Frame("jinfer", greeting)))
    transcript: list[object] = [*greeting, read(connection, most_array_bytes=0).body]
    connection.sendall(encode(Frame("proof", prove(secret, "follower", transcript))))
    return is_proof(read(connection, most_array_bytes=0).body, secret, "leader", transcript)


def _challenge(connection: socket.socket, greeting: list[object], secret: bytes) -> bool:
    """Runs host 0's half. The caller proves itself first, so a stranger gets nothing to test guesses against."""
    nonce = new_nonce()
    connection.sendall(encode(Frame("challenge", nonce)))
    transcript = [*greeting, nonce]
    is_trusted = is_proof(read(connection, most_array_bytes=0).body, secret, "follower", transcript)
    connection.sendall(encode(Frame("proof", prove(secret, "leader", transcript) if is_trusted else None)))
    return is_trusted


def _await_followers(listener: socket.socket, options: HostOptions, secret: bytes) -> dict[int, socket.socket]:
    log.info("waiting at %s for the other hosts", options.coordinator)
    deadline, count = time.monotonic() + MEETING_SECONDS, options.host_count
    followers: dict[int, socket.socket] = {}
    callers: list[socket.socket] = []
    try:
        while missing := [str(index) for index in range(1, count) if index not in followers]:
            if time.monotonic() > deadline:
                raise JinferError(f"host {' and host '.join(missing)} did not come within {MEETING_SECONDS} s")
            if greeted := _greet(listener, secret):
                connection, index, their_count = greeted
                callers.append(connection)
                if their_count != count:
                    raise RequestError(f"host {index} has --host-count {their_count}, and host 0 has {count}")
                if followers.setdefault(index, connection) is not connection:
                    raise RequestError(f"two hosts have --host-index {index}")
            _tell(callers, Frame("alive"))
    except BaseException as error:
        _tell(callers, Frame("end", None if isinstance(error, KeyboardInterrupt) else str(error)))
        for connection in callers:
            connection.close()
        raise
    return dict(sorted(followers.items()))


def _greet(listener: socket.socket, secret: bytes) -> tuple[socket.socket, int, int] | None:
    """The next caller, with its index and its count of hosts. Whatever else connects is dropped."""
    listener.settimeout(1)
    try:
        connection, address = listener.accept()
    except TimeoutError:
        return None
    connection.settimeout(GREETING_SECONDS)
    with contextlib.suppress(EOFError, OSError, ValueError):
        match read(connection, most_array_bytes=0):
            case Frame("jinfer", [int(index), int(count), str(nonce)]) if 0 < index < count:
                if _challenge(connection, [index, count, nonce], secret):
                    return connection, index, count
    log.warning("a caller from %s is no jinfer host with this one's secret, and is ignored", address[0])
    connection.close()
    return None


def _tell(connections: list[socket.socket], message: Frame) -> None:
    for connection in connections:
        with contextlib.suppress(OSError):  # the link will find out
            connection.sendall(encode(message))
