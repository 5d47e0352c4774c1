"""A pipeline stage: consecutive sublayers on one mesh, compiled as one program for each bucket."""

import bisect
import itertools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from jinfer.devices.devices import DeviceGroup
from jinfer.executor.mesh import DeviceMesh, DeviceStorage
from jinfer.models.decoder import Activations, ModelCache, Params, forward, select_sublayers
from jinfer.models.layers.ngrams import calls_host
from jinfer.ops.batch import Batch
from jinfer.planner.device_map import DeviceMap

Arrays = list[jax.Array]


class Bucket(NamedTuple):
    """A size to which batches are padded, and whether they use the kernels for decoding."""

    size: int
    decoding: bool


class StageCache(NamedTuple):
    """The KV cache and the recurrent state of the layers on one mesh."""

    kv: DeviceStorage
    states: DeviceStorage


@dataclass(frozen=True)
class _StageFunction:
    """The function that a stage compiles. Stages of equal shape have equal functions, and so share their programs.

    The large pytrees enter the program as flat lists, since walking them at each step costs a small model 5%.
    """

    params_structure: Any
    kv_structure: Any
    states_structure: Any
    taps: tuple[int, ...]
    saves: bool
    __name__ = "stage"

    def __call__(self, weights: Arrays, kv: Arrays, states: Arrays, batch: Batch, x: Any) -> tuple[Any, ...]:
        params = jax.tree.unflatten(self.params_structure, weights)
        cache = ModelCache(jax.tree.unflatten(self.kv_structure, kv), jax.tree.unflatten(self.states_structure, states))
        activations, cache = forward(params, cache, batch, self.taps, x)
        taps = list(activations.taps.values())
        saved = list(activations.saved.values()) if self.saves else []
        return activations.hidden, taps, saved, jax.tree.leaves(cache.kv), jax.tree.leaves(cache.states)


class PipelineStage:
    """Runs some sublayers, which are numbered as in `decoder.select_sublayers`, and updates their part of the cache."""

    def __init__(
        self, params: Params, sublayers: range, mesh: DeviceMesh, cache: StageCache, taps: Collection[int]
    ) -> None:
        self.mesh = mesh
        self._cache = cache
        first_layer = max(0, sublayers.start) // 2
        mixer_layers = [sublayer // 2 for sublayer in sublayers if sublayer % 2 == 0]
        own_params = select_sublayers(params, sublayers).replace(ropes=mesh.put(params.ropes))
        self._weights, params_structure = jax.tree.flatten(own_params)
        self._kv_slice, kv_structure = _locate_layers(cache.kv.tree, mixer_layers, first_layer)
        self._states_slice, states_structure = _locate_layers(cache.states.tree, mixer_layers, first_layer)
        self._recurrent_layers = [layer for layer in mixer_layers if layer in cache.states.tree]
        self._taps = sorted(tap for tap in taps if 2 * tap - 1 in sublayers)
        relative_taps = tuple(tap - first_layer for tap in self._taps)
        self._structure = params_structure, kv_structure, states_structure, relative_taps
        self._programs: dict[Bucket, Any] = {}

    def compile(self, bucket: Bucket, batch: Batch, x: Any, saves: bool) -> Activations:
        """Compiles the stage for a bucket, and returns the shapes of its results. It `saves` what a commit needs."""
        function = _StageFunction(*self._structure, saves)
        sharded = (False, False, True, True, True)
        program = self.mesh.compile(function, *self._arguments(), batch, x, donate=(1, 2), sharded=sharded)
        self._programs[bucket] = program.run
        return self._activations(*program.results[:3])

    def run(self, bucket: Bucket, batch: Batch, x: Any) -> Activations:
        hidden, taps, saved, kv, states = self._programs[bucket](*self._arguments(), batch, x)
        self._cache.kv.arrays[self._kv_slice] = kv
        self._cache.states.arrays[self._states_slice] = states
        return self._activations(hidden, taps, saved)

    def _arguments(self) -> tuple[Arrays, Arrays, Arrays]:
        return self._weights, self._cache.kv.arrays[self._kv_slice], self._cache.states.arrays[self._states_slice]

    def _activations(self, hidden: jax.Array, taps: Arrays, saved: list[Arrays]) -> Activations:
        taps_by_layer = dict(zip(self._taps, taps, strict=True))
        saved_by_layer = dict(zip(self._recurrent_layers, saved, strict=False))
        return Activations(hidden, taps_by_layer, saved_by_layer)


def split_into_stages(device_map: DeviceMap, params: Params) -> Iterator[tuple[DeviceGroup, range]]:
    """Yields each stage's devices and sublayers, with the embedding as sublayer -1.

    JAX's cache on disk does not keep a program that calls the host, so a stage also ends with a layer that does.
    """
    breaks = [2 * index + 2 for index, layer in enumerate(params.layers) if calls_host(layer.mixer)]
    groups = [device_map.embedding, *device_map.sublayers]
    keys = [(group, bisect.bisect(breaks, sublayer)) for sublayer, group in enumerate(groups, -1)]
    start = -1
    for (group, _), members in itertools.groupby(keys):
        end = start + len(list(members))
        yield group, range(start, end)
        start = end


def _locate_layers(tree: Mapping[int, Any], layers: list[int], first_layer: int) -> tuple[slice, Any]:
    """Returns the slice of a cache's leaves that consecutive layers have, and their structure, renumbered from 0.

    A stage that starts with a layer's second half lacks that layer's cache.
    """
    first_own = first_layer if first_layer in layers else first_layer + 1
    start = len(jax.tree.leaves([arrays for layer, arrays in tree.items() if layer < first_own]))
    leaves, structure = jax.tree.flatten({layer - first_layer: tree[layer] for layer in layers if layer in tree})
    return slice(start, start + len(leaves)), structure
