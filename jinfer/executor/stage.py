"""A stage is a run of blocks on one mesh, compiled as one program for each bucket."""

import bisect
import itertools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from jinfer.devices.devices import DeviceGroup
from jinfer.executor.batches import Bucket
from jinfer.executor.mesh import DeviceMesh
from jinfer.executor.storage import DeviceStorage
from jinfer.models.decoder import Activations, ModelCache, Params, forward, select_sublayers
from jinfer.models.layers.ngrams import calls_host
from jinfer.ops.batch import Batch
from jinfer.planner.device_map import DeviceMap

Arrays = list[jax.Array]


class StageCache(NamedTuple):
    """Of one mesh's layers."""

    pools: DeviceStorage
    states: DeviceStorage


@dataclass(frozen=True)
class _Function:
    """Stages of equal shape have equal functions, and so share their programs.

    The large trees cross into a program as flat lists: walking them at each step costs a small model 5%.
    """

    params: Any  # the structures of the three lists
    pools: Any
    states: Any
    taps: tuple[int, ...]
    saves: bool
    __name__ = "stage"

    def __call__(self, weights: Arrays, pools: Arrays, states: Arrays, batch: Batch, x: Any) -> tuple[Any, ...]:
        cache = ModelCache(jax.tree.unflatten(self.pools, pools), jax.tree.unflatten(self.states, states))
        trace, cache = forward(jax.tree.unflatten(self.params, weights), cache, batch, self.taps, x)
        saved = list(trace.saved.values()) if self.saves else []
        return (
            trace.hidden,
            list(trace.taps.values()),
            saved,
            jax.tree.leaves(cache.kv),
            jax.tree.leaves(cache.states),
        )


class PipelineStage:
    """`blocks` counts as `decoder.select_sublayers` does."""

    def __init__(
        self, params: Params, blocks: range, mesh: DeviceMesh, memory: StageCache, taps: Collection[int]
    ) -> None:
        self.mesh, self._memory, first = mesh, memory, max(0, blocks.start) // 2
        self._weights, params_tree = jax.tree.flatten(
            select_sublayers(params, blocks).replace(ropes=mesh.put(params.ropes))
        )
        self._taps = sorted(tap for tap in taps if 2 * tap - 1 in blocks)
        mixers = [block // 2 for block in blocks if block % 2 == 0]
        (self._pools, pools), (self._states, states) = (_part(storage.tree, mixers, first) for storage in memory)
        self._layers = [layer for layer in mixers if layer in memory.states.tree]
        self._structure = params_tree, pools, states, tuple(tap - first for tap in self._taps)
        self._programs: dict[Bucket, Any] = {}

    def compile(self, bucket: Bucket, batch: Batch, x: Any, saves: bool) -> Activations:
        """Gives the shapes of what a run leaves."""
        function, own = _Function(*self._structure, saves), (False, False, True, True, True)
        program = self.mesh.compile(function, *self._arguments(), batch, x, donate=(1, 2), sharded=own)
        self._programs[bucket] = program.run
        return self._trace(*program.results[:3])

    def run(self, bucket: Bucket, batch: Batch, x: Any) -> Activations:
        pools, states = self._memory.pools.arrays, self._memory.states.arrays
        *left, pools[self._pools], states[self._states] = self._programs[bucket](*self._arguments(), batch, x)
        return self._trace(*left)

    def _arguments(self) -> tuple[Arrays, Arrays, Arrays]:
        return self._weights, self._memory.pools.arrays[self._pools], self._memory.states.arrays[self._states]

    def _trace(self, hidden: jax.Array, taps: Arrays, saved: list[Arrays]) -> Activations:
        return Activations(
            hidden, dict(zip(self._taps, taps, strict=True)), dict(zip(self._layers, saved, strict=False))
        )


def runs_of(layout: DeviceMap, params: Params) -> Iterator[tuple[DeviceGroup, range]]:
    """JAX's cache on disk does not keep a program that calls the host, so a stage ends with the layer that does."""
    start, ends = -1, [2 * i + 2 for i, layer in enumerate(params.layers) if calls_host(layer.mixer)]
    keys = [
        (group, bisect.bisect(ends, block)) for block, group in enumerate([layout.embedding, *layout.sublayers], -1)
    ]
    for (group, _), blocks in itertools.groupby(keys):
        yield group, range(start, start := start + len(list(blocks)))


def _part(tree: Mapping[int, Any], layers: list[int], first: int) -> tuple[slice, Any]:
    """Where some neighbouring layers lie among a tree's leaves, and their structure, with `first` as layer 0."""
    start = len(jax.tree.leaves([arrays for layer, arrays in tree.items() if layer < first + (first not in layers)]))
    leaves, structure = jax.tree.flatten({layer - first: tree[layer] for layer in layers if layer in tree})
    return slice(start, start + len(leaves)), structure
