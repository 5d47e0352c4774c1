"""`jinfer serve` on several hosts: how each one starts, and how it ends when another does."""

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

_NEWS_SECONDS = 0.5  # a collective may fail before the link knows which host has died
_LAST_SECONDS = 10  # for the servers to tell their clients


@contextlib.contextmanager
def run_leader(options: HostOptions, keys: ApiKeys, model: Launcher) -> Iterator["InputProcessor"]:
    with _linked(options, keys) as link:
        from jinfer.distributed.startup import lead

        engine = lead(link, model.options)

        def abandon(reason: str | None) -> None:
            timer = threading.Timer(_LAST_SECONDS, _end, [reason])
            timer.daemon = True
            timer.start()
            engine.abandon(str(reason))

        link.on_end = abandon
        yield model.input_processor_for(engine)


def run_follower(options: HostOptions, keys: ApiKeys, model: Launcher, systemd: Systemd) -> NoReturn:
    with _linked(options, keys) as link:
        from jinfer.distributed import startup

        systemd.ready("following host 0")  # from here on, the link ends this process if anything fails
        systemd.ping_forever()
        startup.follow(link, model.options)


@contextlib.contextmanager
def _linked(options: HostOptions, keys: ApiKeys) -> Iterator["Transport"]:
    """However the block ends, the other hosts are told why."""
    from jinfer.distributed.rendezvous import connect_hosts
    from jinfer.distributed.secret import read_secret
    from jinfer.distributed.transport import Transport

    link = Transport(options, connect_hosts(options, read_secret(options, keys.joint_secret)), _end)
    name = f"host {options.host_index}"
    try:
        yield link
    except KeyboardInterrupt:
        link.end(f"{name} was stopped by a signal" if link.index else None)
        raise
    except Exception as error:
        if link.ended.wait(0 if isinstance(error, RequestError) else _NEWS_SECONDS) and link.reason is None:
            _end(None)
        log.debug("%s failed", name, exc_info=True)
        is_ours = isinstance(error, JinferError)
        cause = str(error) if is_ours else f"{type(error).__name__}: {' '.join(str(error).split())}"
        link.end(reason := f"{name} has failed: {cause}")
        if link.reason == reason and is_ours:
            raise
        raise JinferError(link.reason or reason) from None
    link.end(None)


def _end(reason: str | None) -> NoReturn:
    if reason is None:
        log.info("stopped, with host 0")
    exit_now(reason and f"error: {reason}", 1 if reason else 0)
