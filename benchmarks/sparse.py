"""Sparse attention at Flash-Next's shape: what one token costs one layer, by the length of its context.

    python -m benchmarks.sparse [--contexts 8000 64000] [--types f16 q8_0] [--threads N]

The index and the queries are random, so the indexer's choices are scattered, and neighbouring tokens share no more of
them than chance has it. Pages are shuffled. Before each call, the caches are flushed, as a step's weights flush them.
The time of the same call with no rows is taken off, since a step pays for a call once and not for each layer.
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jinfer.backends.registry import choose_backend
from jinfer.ops.attention import attend, store_kv
from jinfer.ops.backend import Backend
from jinfer.ops.batch import Batch, Chunk, pack
from jinfer.ops.indexer import choose_groups, store_index_keys
from jinfer.ops.kv_cache import KVCache, kv_cache_shapes, pages_for
from jinfer.ops.matrix import RMSNorm
from jinfer.ops.rope import Rope, Rotation, rotation_of

HEADS = 24
KV_HEADS = 2
HEAD_SIZE = 256
PAIRS = 32
INDEX_HEADS = 4
INDEX_SIZE = 128
BUDGET = 2048
GROUP = 4
CHUNK = 512
MOST_TOKENS = 262_144
ROPE = Rope(np.geomspace(1, 1e-7, PAIRS, dtype=np.float32), np.zeros(PAIRS, np.int32), 1.0, False)
NORMS, INDEX_NORMS = ((RMSNorm(np.ones(size, np.float32), 1e-6),) * 2 for size in (HEAD_SIZE, INDEX_SIZE))
RNG = np.random.default_rng(0)
FLUSH = np.ones(1 << 25, np.float32)  # four times the last-level cache of most processors


def normal(*shape: int) -> jax.Array:
    return jax.device_put(RNG.standard_normal(shape, np.float32))


@functools.partial(jax.jit, donate_argnums=0)
def fill(pool: KVCache, k: jax.Array, v: jax.Array, raw: jax.Array, batch: Batch) -> KVCache:
    rotation = rotation_of(ROPE, batch)
    index = pool.index and store_index_keys(raw, INDEX_NORMS[1], rotation, pool.index, batch)
    return store_kv(k, v, NORMS[1], rotation, pool.replace(index=index), batch)


@functools.partial(jax.jit, donate_argnums=0)
def indexer(pool: KVCache, qk: list[jax.Array], rotation: Rotation, batch: Batch) -> tuple[jax.Array, KVCache]:
    chosen, index = choose_groups(*qk, INDEX_NORMS, rotation, pool.index, batch, BUDGET)
    return chosen, pool.replace(index=index)


@functools.partial(jax.jit, donate_argnums=0)
def attention(
    pool: KVCache, qkv: list[jax.Array], rotation: Rotation, batch: Batch, chosen: Any
) -> tuple[jax.Array, KVCache]:
    return attend(*qkv, NORMS, rotation, pool, batch, gated=True, chosen=chosen)


class Layer:
    """One layer's pool, with so many tokens in it."""

    def __init__(self, backend: Backend, type: str, context: int, sparse: bool) -> None:
        index = (INDEX_SIZE, GROUP) if sparse else None
        shapes = kv_cache_shapes(pages_for(context), KV_HEADS, HEAD_SIZE, (type, type), index)
        self._backend = backend
        self._context = context
        self._pages = RNG.permutation(pages_for(context)).tolist()
        self._pool = jax.jit(lambda: backend.reserve(shapes))()
        kv = [normal(CHUNK, KV_HEADS * HEAD_SIZE) for _ in range(2)]
        for start in range(0, context, CHUNK):
            batch = self._batch(start, min(CHUNK, context - start), CHUNK)
            self._pool = fill(self._pool, *kv, normal(CHUNK, INDEX_SIZE), batch)

    def times(self, rows: int) -> np.ndarray:
        """The seconds of attention and of the indexer, for the context's last rows with new queries."""
        return np.subtract(self._times(rows, rows), self._times(0, rows))

    def _times(self, count: int, rows: int) -> tuple[float, float]:
        batch = jax.device_put(self._batch(self._context - rows, count, rows))
        chosen = None
        choosing = 0.0
        rotation = jax.jit(rotation_of)(ROPE, batch)
        if self._pool.index:
            qk = [normal(rows, heads * INDEX_SIZE) for heads in (INDEX_HEADS, 1)]
            choosing, chosen = self._timed(indexer, qk, rotation, batch)
        qkv = [normal(rows, heads * HEAD_SIZE) for heads in (2 * HEADS, KV_HEADS, KV_HEADS)]
        return self._timed(attention, qkv, rotation, batch, chosen)[0], choosing

    def _batch(self, start: int, count: int, size: int) -> Batch:
        return pack([Chunk([0] * count, start, self._pages)], size, 1, pages_for(MOST_TOKENS), self._backend, size > 1)

    def _timed(self, program: Callable[..., Any], *arguments: Any) -> tuple[float, jax.Array]:
        jax.block_until_ready((self._pool, arguments))
        FLUSH.max()
        start = time.perf_counter()
        result, self._pool = jax.block_until_ready(program(self._pool, *arguments))
        return time.perf_counter() - start, result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--contexts", type=int, nargs="+", default=[512, 2048, 8000, 64000])
    parser.add_argument("--types", nargs="+", default=["f16", "q8_0"])
    parser.add_argument("--threads", type=int, default=-1)
    parser.add_argument("--rounds", type=int, default=5, help="of a prefill; decoding has eight times as many")
    options = parser.parse_args()
    backend = choose_backend(options.threads)
    print(f"{backend.name} kernels, {backend.threads} threads; medians, in microseconds a token and layer\n")
    print("| KV type | Rows | Context | Sparse attention | Indexer | Dense attention |\n|---|---|---|---|---|---|")
    for type in options.types:
        layers = {(n, True): Layer(backend, type, n, True) for n in options.contexts}
        layers |= {(n, False): Layer(backend, type, n, False) for n in options.contexts if n <= BUDGET}
        for rows, count in ((1, 8 * options.rounds), (CHUNK, options.rounds)):
            # The contexts take turns, so that a change in the machine's speed meets them all.
            rounds = [{key: layer.times(rows) for key, layer in layers.items()} for _ in range(1 + count)][1:]
            for n in options.contexts:
                cells = [
                    f"{1e6 * statistics.median(each[key][part] for each in rounds) / rows:.1f}" if key in layers else ""
                    for key, part in (((n, True), 0), ((n, True), 1), ((n, False), 0))
                ]
                print(f"| {type} | {rows} | {n:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
