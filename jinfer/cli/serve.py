"""`jinfer serve` runs the servers in a thread, while the main thread loads the model and then watches the engine."""

import contextlib
import gc
import importlib
import ipaddress
import logging
import os
import signal
import socket
import threading
import time
from concurrent.futures import wait
from typing import TYPE_CHECKING

from jinfer.cli import hosts, launch
from jinfer.cli.flags import Parser
from jinfer.cli.main import exit_now
from jinfer.cli.memory import share_one_heap
from jinfer.cli.signals import stop_on_signals
from jinfer.cli.systemd import Systemd
from jinfer.errors import JinferError, RequestError
from jinfer.options.hosts import HostOptions
from jinfer.options.server import ServerOptions
from jinfer.serving.auth import ApiKeys
from jinfer.serving.http.sockets import address, grpc_socket, listen
from jinfer.serving.service import Service

if TYPE_CHECKING:
    from jinfer.engine.engine import Engine
    from jinfer.serving.launcher import RunningServers

log = logging.getLogger(__name__)

GROUPS = ServerOptions, HostOptions, *launch.GROUPS
WATCH_SECONDS = 0.2
CLOSE_SECONDS = 15  # for the engine to close, beyond --slot-save-seconds


def run(arguments: list[str]) -> None:
    keywords = Parser("serve", "Serves a model over HTTP and gRPC.", GROUPS).keywords(arguments)
    options = ServerOptions().take(keywords)
    host_options = HostOptions().take(keywords)
    launcher = launch.Launcher(keywords)
    systemd = Systemd()
    if launcher.print_info_if_asked():
        return
    share_one_heap()
    with systemd.supervising():
        if host_options.host_index:
            hosts.run_follower(host_options, ApiKeys(options), launcher, systemd)
        _serve(Service(options, launcher.model_name), launcher, host_options, systemd)
    log.info("stopped")
    exit_now(None, 0)  # or Python would wait for threads whose clients have gone, and JAX for the followers


def _serve(service: Service, launcher: launch.Launcher, host_options: HostOptions, systemd: Systemd) -> None:
    """Loads the model, serves until a signal comes, and shuts down.

    After a failure the engine is not closed, since that might hang, or save corrupt state.
    """
    with listen(service.options) as sockets:
        _check_exposure(service, sockets)
        from jinfer.serving.launcher import run_servers

        with run_servers(service, sockets) as servers, contextlib.ExitStack() as stack:
            _announce(service, sockets)
            _freeze_libraries()
            if host_options.coordinator:
                input_processor = stack.enter_context(hosts.run_leader(host_options, service.keys, launcher))
            else:
                input_processor = launcher.start()
            engine = input_processor.engine
            engine.max_queue = service.options.max_queue
            stop_on_signals(lambda: setattr(service, "is_stopping", True), _exit_on_second_signal)
            service.set_ready(input_processor)
            log.info("ready: %d tokens of context, %d slots", engine.context, engine.plan.parallel)
            systemd.ready(service.state(engine))
            _watch(service, engine, servers, systemd)
            systemd.stopping("waiting for open requests")
            _drain(service, engine, servers)
            systemd.status("closing the model")
            _close(engine, launcher.options.engine.slot_save_seconds + CLOSE_SECONDS)


def _freeze_libraries() -> None:
    """Hides the libraries' objects from the garbage collector, which holds the GIL while it walks them.

    It comes before the model is loaded, since sleep needs the collector to free that.
    """
    importlib.import_module("jinfer.loading")
    gc.freeze()


def _check_exposure(service: Service, sockets: list[socket.socket]) -> None:
    """Warns of a server that is open to the network, and refuses one whose key was meant to be set."""
    addresses = (listener.getsockname()[0] for listener in sockets if listener.family != socket.AF_UNIX)
    if service.keys.are_required or all(ipaddress.ip_address(each).is_loopback for each in addresses):
        return
    for option in ServerOptions.options():
        if option.name in ("api_key", "api_key_file") and os.environ.get(str(option.variable)) == "":
            raise RequestError(
                f"{option.variable} is empty, which would leave the server open to the network; "
                "give it a value, or unset it to serve without a key"
            )
    log.warning("anyone who can reach this machine can use the model; set --api-key")


def _announce(service: Service, sockets: list[socket.socket]) -> None:
    options = service.options
    addresses = [address(listener, "https" if options.ssl_cert_file else "http") for listener in sockets]
    if options.grpc_port:
        grpc_address = grpc_socket(options) or f"port {options.grpc_port}"
        addresses.append(f"{grpc_address} for gRPC")
    log.info("listening on %s", ", ".join(addresses))


def _watch(service: Service, engine: "Engine", servers: "RunningServers", systemd: Systemd) -> None:
    """Waits for a signal. The engine has a watchdog of its own, so systemd's covers the event loop and Python."""
    while not service.is_stopping:
        systemd.status(service.state(engine))
        systemd.ping(lambda: servers.is_responsive(WATCH_SECONDS))
        _pause(engine, servers, WATCH_SECONDS)


def _drain(service: Service, engine: "Engine", servers: "RunningServers") -> None:
    """Waits up to --drain-seconds for the open requests, and then aborts those that are left."""
    seconds = service.options.drain_seconds
    deadline = time.monotonic() + seconds
    servers.is_responsive(WATCH_SECONDS)  # a request that was just being let in is counted after this
    count = service.open_requests
    if count:
        log.info("stopping: waiting up to %g s for open requests (%d); a second signal ends it now", seconds, count)
    while service.open_requests and (left := deadline - time.monotonic()) > 0:
        _pause(engine, servers, min(left, WATCH_SECONDS))
    servers.loop.call_soon_threadsafe(service.abort_requests)
    servers.is_responsive(WATCH_SECONDS)


def _pause(engine: "Engine", servers: "RunningServers", seconds: float) -> None:
    """Sleeps for so long. If the engine or the servers have stopped, it raises their reason."""
    if wait([servers.ended], seconds).done or engine.stopped:
        raise JinferError(engine.stopped or f"the server failed: {servers.ended.exception()!r}")


def _close(engine: "Engine", seconds: float) -> None:
    closing = threading.Thread(target=engine.close, name="jinfer-closing", daemon=True)
    closing.start()
    closing.join(seconds)
    if engine.failure:
        raise JinferError(engine.failure)
    if closing.is_alive():
        raise JinferError(f"the engine has not ended its step or its save within {seconds:g} s of the shutdown")


def _exit_on_second_signal(number: signal.Signals) -> None:
    exit_now(f"ended by a second signal, {number.name}", 128 + number)
