"""The tasks that scripts/gpu-check has for several GPUs, on virtual devices."""

import jax
import numpy as np
import pytest

from benchmarks.gpu import several
from benchmarks.gpu.inspection import collectives
from jinfer.devices import link


def test_collectives_are_found_in_what_xla_compiles():
    def both(x):
        return jax.lax.all_gather(jax.lax.psum(x, "gpus")[:, :3], "gpus")

    mesh = jax.sharding.Mesh(jax.devices()[:2], ("gpus",))
    rows = jax.P("gpus")
    program = jax.jit(jax.shard_map(both, mesh=mesh, in_specs=rows, out_specs=rows))
    hlo = program.lower(np.zeros((8, 5), np.float32)).compile().as_text()
    assert collectives(hlo) == [("all-reduce", 20), ("all-gather", 24)]


def test_a_link_that_fails_is_reported_with_its_gpus(monkeypatch):
    monkeypatch.setattr(link, "_try_all_reduce", lambda *_: "3 of 8 sums are wrong")
    error = several.task("cards links on CPU2,CPU3")["error"]
    assert "3 of 8 sums are wrong" in error and "'CPU3': " in error


@pytest.mark.slow
def test_traffic_is_measured(monkeypatch):
    monkeypatch.setattr(link, "_try_all_reduce", lambda *_: None)
    monkeypatch.setattr(link, "_checked", set())
    result = several.task("cards traffic on CPU0,CPU1")
    assert len(result) == 3 and min(result.values()) > 0
