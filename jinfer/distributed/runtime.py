"""Starts `jax.distributed`, after which JAX knows the devices of all hosts."""

import functools
import os
import socket
from typing import Any

import jax
import psutil
from jax._src import distributed, xla_bridge
from jax._src.lib import _jax

from jinfer.distributed.relay import relay_to
from jinfer.distributed.transport import Transport
from jinfer.options.hosts import split_address


def start_runtime(transport: Transport) -> None:
    """Joins this process to the others. This must happen before JAX has opened any device.

    The process must then end with `os._exit`, since JAX would wait at its exit for hosts that have gone.
    """
    _configure(transport.address)
    if transport.index == 0:
        address = _free_address(transport.address)
        transport.all_gather(address)
    else:
        leader_address, *_ = transport.all_gather(None)
        address = relay_to(split_address(leader_address))
    jax.distributed.initialize(
        address,
        transport.count,
        transport.index,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    client: Any = distributed.global_state.client
    # By itself, Gloo would listen on whatever address the machine's name has.
    gloo = _jax.make_gloo_tcp_collectives(client, hostname=transport.address)
    xla_bridge.register_backend_factory("cpu", functools.partial(xla_bridge.make_cpu_client, gloo), fail_quietly=False)


def _configure(address: str) -> None:
    jax.config.update("jax_enable_preemption_service", False)  # It would take SIGTERM for itself.
    # In JAX 0.12 a collective hangs unless the hosts' programs are equal, down to the call stacks that they record.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    # XLA would share out its autotuning among the hosts, and wait for those that never compile the program.
    os.environ["XLA_FLAGS"] = f"--xla_gpu_shard_autotuning=false {os.environ.get('XLA_FLAGS', '')}".strip()
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")


def _free_address(host: str) -> str:
    is_ipv6 = ":" in host
    with socket.create_server((host, 0), family=socket.AF_INET6 if is_ipv6 else socket.AF_INET) as probe:
        port = probe.getsockname()[1]
    return f"[{host}]:{port}" if is_ipv6 else f"{host}:{port}"
