"""Small JAX programs, which the tests run on simulated GPUs."""

import ctypes

import jax
import numpy as np

from simulator.counts import own_counts
from tests.simulator.driver import Driver


def add_one(size, times):
    """Sends `size` floats to the GPU, adds 1 to them so many times, and returns the first."""
    values = jax.device_put(np.zeros(size, np.float32))
    step = jax.jit(lambda x: x + 1)
    for _ in range(times):
        values = step(values)
    return float(np.asarray(values)[0])


def sum_and_gather(rows):
    """Gives each GPU one row. Returns the rows' sum and the rows themselves as each GPU sees them, and the counts."""
    mesh = jax.sharding.Mesh(jax.devices(), ("gpus",))

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=jax.P("gpus"), out_specs=jax.P("gpus"))
    def exchange(row):
        return jax.lax.psum(row, "gpus"), jax.lax.all_gather(row, "gpus", axis=1)

    sums, gathered = exchange(np.array(rows, np.float32))
    return np.asarray(sums).tolist(), np.asarray(gathered).tolist(), own_counts()


def fill_memory(mib):
    """Takes this much from the pool, frees it and synchronises, first with no release threshold and then with one.

    Returns the driver's status and the bytes still held, for each round.
    """
    driver = Driver()
    pool = ctypes.c_void_p()
    pointer = ctypes.c_uint64()
    driver.call("cuDeviceGetDefaultMemPool", ctypes.byref(pool), 0)
    rounds = []
    for threshold in (0, 1 << 40):
        driver.call("cuMemPoolSetAttribute", pool, 4, ctypes.byref(ctypes.c_uint64(threshold)))
        status = driver.library.cuMemAllocFromPoolAsync(ctypes.byref(pointer), ctypes.c_size_t(mib << 20), pool, None)
        driver.call("cuMemFreeAsync", pointer, None)
        driver.call("cuCtxSynchronize")
        rounds.append((status, own_counts()["memory"][0]["bytes_held"]))
    return rounds
