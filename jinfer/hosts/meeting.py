"""Each follower connects to the first host, and says who it is."""

import contextlib
import ipaddress
import logging
import socket
import time

from jinfer.errors import JinferError, RequestError
from jinfer.hosts.wire import Message, encode, read
from jinfer.options.hosts import HostOptions, split_address

log = logging.getLogger(__name__)

MEETING_SECONDS = 300
GREETING_SECONDS = 5
RETRY_SECONDS = 0.1


def meet(options: HostOptions) -> dict[int, socket.socket]:
    """A connection to each follower, or the one to the first host."""
    name, port = split_address(options.coordinator or "")
    try:
        family, *_, address = socket.getaddrinfo(name, port, type=socket.SOCK_STREAM)[0]
        if (place := ipaddress.ip_address(address[0])).is_unspecified:
            raise RequestError(f"--coordinator must name one address of host 0, not {name}")
        if options.host_index:
            return {0: _call((str(place), port), options)}
        with socket.create_server(address, family=family) as listener:
            if not place.is_loopback:
                log.warning("the link between the hosts has no authentication; use it only on a trusted network")
            return _await_followers(listener, options)
    except OSError as error:
        raise JinferError(f"--coordinator {options.coordinator}: {error.strerror or error}") from None


def _call(address: tuple[str, int], options: HostOptions) -> socket.socket:
    log.info("calling host 0 at %s", options.coordinator)
    deadline = time.monotonic() + MEETING_SECONDS
    while True:
        try:
            connection = socket.create_connection(address, GREETING_SECONDS)
            connection.sendall(encode(Message("jinfer", [options.host_index, options.host_count])))
            return connection
        except OSError as error:
            if time.monotonic() > deadline:
                cause = f"within {MEETING_SECONDS} s ({error.strerror or error})"
                raise JinferError(f"host 0 did not answer at {options.coordinator} {cause}") from None
        time.sleep(RETRY_SECONDS)


def _await_followers(listener: socket.socket, options: HostOptions) -> dict[int, socket.socket]:
    log.info("waiting at %s for the other hosts", options.coordinator)
    deadline, count = time.monotonic() + MEETING_SECONDS, options.host_count
    followers: dict[int, socket.socket] = {}
    callers: list[socket.socket] = []
    try:
        while missing := [str(index) for index in range(1, count) if index not in followers]:
            if time.monotonic() > deadline:
                raise JinferError(f"host {' and host '.join(missing)} did not come within {MEETING_SECONDS} s")
            if greeted := _greet(listener):
                connection, index, their_count = greeted
                callers.append(connection)
                if their_count != count:
                    raise RequestError(f"host {index} has --host-count {their_count}, and host 0 has {count}")
                if followers.setdefault(index, connection) is not connection:
                    raise RequestError(f"two hosts have --host-index {index}")
            _tell(callers, Message("alive"))
    except BaseException as error:
        _tell(callers, Message("end", None if isinstance(error, KeyboardInterrupt) else str(error)))
        for connection in callers:
            connection.close()
        raise
    return dict(sorted(followers.items()))


def _greet(listener: socket.socket) -> tuple[socket.socket, int, int] | None:
    """The next caller, with its index and its count of hosts. Whatever else connects is dropped."""
    listener.settimeout(1)
    try:
        connection, address = listener.accept()
    except TimeoutError:
        return None
    connection.settimeout(GREETING_SECONDS)
    with contextlib.suppress(EOFError, OSError, ValueError):
        match read(connection, most_array_bytes=0):
            case Message("jinfer", [int(index), int(count)]) if 0 < index < count:
                return connection, index, count
    log.warning("a caller from %s is no jinfer host, and is ignored", address[0])
    connection.close()
    return None


def _tell(connections: list[socket.socket], message: Message) -> None:
    for connection in connections:
        with contextlib.suppress(OSError):  # the link will find out
            connection.sendall(encode(message))
