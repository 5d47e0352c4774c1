"""Runs `jinfer serve` on several hosts: starts the leader or a follower, and ends it when another host ends."""

import contextlib
import logging
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, NoReturn

from jinfer.cli.launch import Launcher
from jinfer.cli.main import exit_now
from jinfer.cli.systemd import Systemd
from jinfer.errors import JinferError, RequestError
from jinfer.options.hosts import HostOptions
from jinfer.serving.auth import ApiKeys

if TYPE_CHECKING:
    from jinfer.distributed.transport import Transport
    from jinfer.frontend.input_processor import InputProcessor

log = logging.getLogger(__name__)

_FAILURE_WAIT_SECONDS = 0.5  # a collective may fail before the transport knows which host has died
_EXIT_SECONDS = 10  # for the servers to tell their clients


@contextlib.contextmanager
def run_leader(options: HostOptions, keys: ApiKeys, launcher: Launcher) -> Iterator["InputProcessor"]:
    """Starts the engine on host 0, and keeps the followers connected until the block ends."""
    with _connect(options, keys) as transport:
        from jinfer.distributed.startup import lead

        engine = lead(transport, launcher.options)

        def abandon(reason: str | None) -> None:
            timer = threading.Timer(_EXIT_SECONDS, _exit, [reason])
            timer.daemon = True
            timer.start()
            engine.abandon(str(reason))

        transport.on_end = abandon
        yield launcher.input_processor_for(engine)


def run_follower(options: HostOptions, keys: ApiKeys, launcher: Launcher, systemd: Systemd) -> NoReturn:
    with _connect(options, keys) as transport:
        from jinfer.distributed import startup

        systemd.ready("following host 0")  # from here on, the transport ends this process if anything fails
        systemd.ping_forever()
        startup.follow(transport, launcher.options)


@contextlib.contextmanager
def _connect(options: HostOptions, keys: ApiKeys) -> Iterator["Transport"]:
    """Connects the hosts. However the block ends, the others are told why."""
    from jinfer.distributed.rendezvous import connect_hosts
    from jinfer.distributed.secret import read_secret
    from jinfer.distributed.transport import Transport

    secret = read_secret(options, keys.joint_secret)
    transport = Transport(options, connect_hosts(options, secret), _exit)
    name = f"host {options.host_index}"
    try:
        yield transport
    except KeyboardInterrupt:
        transport.end(f"{name} was stopped by a signal" if transport.index else None)
        raise
    except Exception as error:
        seconds = 0 if isinstance(error, RequestError) else _FAILURE_WAIT_SECONDS
        if transport.ended.wait(seconds) and transport.reason is None:
            _exit(None)
        log.debug("%s failed", name, exc_info=True)
        is_ours = isinstance(error, JinferError)
        cause = str(error) if is_ours else f"{type(error).__name__}: {' '.join(str(error).split())}"
        reason = f"{name} has failed: {cause}"
        transport.end(reason)
        if transport.reason == reason and is_ours:
            raise
        raise JinferError(transport.reason or reason) from None
    transport.end(None)


def _exit(reason: str | None) -> NoReturn:
    if reason:
        exit_now(f"error: {reason}", 1)
    log.info("stopped, with host 0")
    exit_now(None, 0)
