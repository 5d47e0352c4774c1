"""Checks an all-reduce over all of this process's devices. As a program, it takes "PLATFORM COUNT SIZE" arguments."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jinfer.backends.isolation import Result, serve

_ROUNDS = 3  # Each has new values, so that a stale buffer shows.


def all_reduce(devices: Sequence[Any]) -> tuple[Callable[[jax.Array], jax.Array], Any]:
    """Returns a function that gives each device the sum of all rows in place of its own, and the rows' sharding."""
    mesh = jax.sharding.Mesh(devices, ("gpus",))
    rows = jax.P("gpus")
    function = jax.shard_map(lambda x: jax.lax.psum(x, "gpus"), mesh=mesh, in_specs=rows, out_specs=rows)
    return jax.jit(function), jax.NamedSharding(mesh, rows)


def check(task: str) -> Result:
    platform, count, size = task.split()
    devices = jax.local_devices(backend=platform)
    if len(devices) != int(count):
        return {"error": f"its process finds {len(devices)} of the {count} devices"}
    return check_sums(devices, int(size))


def check_sums(devices: Sequence[Any], size: int) -> Result:
    function, sharding = all_reduce(devices)
    random = np.random.default_rng()
    for _ in range(_ROUNDS):
        rows = random.integers(1, 1 << 16, (len(devices), size)).astype(np.float32)  # Their sums are exact.
        sums = np.asarray(function(jax.device_put(rows, sharding)))
        wrong = int((sums != rows.sum(axis=0)).sum())
        if wrong:
            return {"error": f"{wrong:,} of {rows.size:,} sums are wrong"}
    return {}


if __name__ == "__main__":
    serve(check)
