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


def start_runtime(link: Transport) -> None:
    """It must run before JAX has opened any device. The process must end with `os._exit`, since JAX would wait at
    its exit for hosts that have gone."""
    _configure(link.address)
    address = link.gather(None if link.index else _free_address(link.address))[0]
    address = relay_to(split_address(address)) if link.index else address
    jax.distributed.initialize(
        address, link.count, link.index, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    client: Any = distributed.global_state.client
    # By itself, Gloo would listen on whatever address the machine's name has.
    gloo = _jax.make_gloo_tcp_collectives(client, hostname=link.address)
    xla_bridge.register_backend_factory("cpu", functools.partial(xla_bridge.make_cpu_client, gloo), fail_quietly=False)


def _configure(address: str) -> None:
    jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM for itself
    # In JAX 0.12 a collective hangs unless the hosts' programs are equal, down to the call stacks that they record.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    # XLA would share out its tuning among the hosts, and wait for those that never compile the program.
    os.environ["XLA_FLAGS"] = f"--xla_gpu_shard_autotuning=false {os.environ.get('XLA_FLAGS', '')}".strip()
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")


def _free_address(host: str) -> str:
    with socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        return f"{f'[{host}]' if ':' in host else host}:{probe.getsockname()[1]}"
