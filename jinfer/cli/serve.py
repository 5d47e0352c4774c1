"""`jinfer serve`: the servers run in a thread, while this one loads the model and then watches the engine."""

import contextlib
import ipaddress
import logging
import socket
from concurrent.futures import Future, wait

from jinfer.cli import hosts, launch
from jinfer.cli.flags import Parser
from jinfer.cli.main import leave
from jinfer.errors import JinferError
from jinfer.options.hosts import HostOptions
from jinfer.options.server import ServerOptions
from jinfer.serving.http.sockets import address, listen
from jinfer.serving.service import Service

log = logging.getLogger(__name__)

GROUPS = ServerOptions, HostOptions, *launch.GROUPS
WATCH_SECONDS = 0.5


def run(arguments: list[str]) -> None:
    keywords = Parser("serve", "Serves a model over HTTP and gRPC.", GROUPS).keywords(arguments)
    options, others = ServerOptions().take(keywords), HostOptions().take(keywords)
    model = launch.Launch(keywords)
    if model.inform():
        return
    if others.host_index:
        hosts.follow(others, model)
    service = Service(options, model.model_name)
    with listen(options) as sockets:
        from jinfer.serving.servers import serving

        with serving(service, sockets) as servers, contextlib.ExitStack() as stack:
            _announce(service, sockets)
            prompter = stack.enter_context(hosts.leading(others, model)) if others.coordinator else model.start()
            prompter.engine.max_queue = options.max_queue
            with contextlib.closing(prompter.engine), contextlib.suppress(KeyboardInterrupt):
                service.open(prompter)
                log.info(
                    "ready: %d tokens of context, %d slots", prompter.engine.context, prompter.engine.plan.parallel
                )
                _watch(service, servers)
    log.info("stopped")
    if others.coordinator:
        leave(None, 0)  # or JAX would wait for the followers, which have gone


def _announce(service: Service, sockets: list[socket.socket]) -> None:
    scheme, grpc = "https" if service.options.ssl_cert_file else "http", service.options.grpc_port
    places = [address(listener, scheme) for listener in sockets] + ([f"port {grpc} for gRPC"] if grpc else [])
    log.info("listening on %s", ", ".join(places))
    hosts = (listener.getsockname()[0] for listener in sockets if listener.family != socket.AF_UNIX)
    if service.admits(None) and not all(ipaddress.ip_address(host).is_loopback for host in hosts):
        log.warning("anyone who can reach this machine can use the model; set --api-key")


def _watch(service: Service, servers: Future[None]) -> None:
    """Ends only by raising: for a signal, or with the reason why the engine or the servers stopped."""
    engine = service.prompter.engine
    while not engine.stopped and not wait([servers], WATCH_SECONDS).done:
        pass
    raise JinferError(engine.stopped or f"the server failed: {servers.exception()!r}")
