"""The model's compiled programs, and the pool that they work on."""

import bisect
import functools
from collections.abc import Sequence

import jax
import numpy as np

from jinfer.models.decoder import reserve_cache, trunk
from jinfer.models.layers import Head, head
from jinfer.models.model import Model
from jinfer.ops.batch import Array, Batch, Chunk, Rows, pack
from jinfer.ops.pool import pages_for
from jinfer.options import EngineOptions

MIDDLE_BUCKET = 64


def _logits(weights: Head, rows: Rows, hidden: jax.Array, chosen: Array) -> jax.Array:
    return head(weights, rows, hidden[chosen])


class Runner:
    """Every program is compiled here, once for each bucket of token counts. Kernels skip the padding."""

    def __init__(self, model: Model, options: EngineOptions) -> None:
        self._model, self._slots = model, options.parallel
        self.pages = pages_for(options.ctx_size)
        types = options.cache_type_k, options.cache_type_v
        cache = jax.jit(functools.partial(reserve_cache, model.config, self.pages, types, model.backend))()

        # The large trees cross into the program as flat lists: walking them at each step costs a small model 5%.
        self._weights, params_tree = jax.tree.flatten(model.params)
        self._pools, cache_tree = jax.tree.flatten(cache)

        @functools.partial(jax.jit, donate_argnames="pools")
        def step(weights: list[jax.Array], pools: list[jax.Array], batch: Batch) -> tuple[jax.Array, list[jax.Array]]:
            hidden, cache = trunk(params_tree.unflatten(weights), cache_tree.unflatten(pools), batch)
            return hidden, jax.tree.leaves(cache)

        sizes = options.parallel, MIDDLE_BUCKET, options.ubatch_size
        self._buckets = sorted({min(size, options.ubatch_size) for size in sizes})
        self._trunks, self._heads = {}, {}
        for size in self._buckets:
            batch = pack([], size, self._slots, self.pages, model.backend)
            self._trunks[size] = step.lower(self._weights, self._pools, batch).compile()
            hidden = jax.ShapeDtypeStruct((size, model.config.width), np.float32)
            for width in {self._slots, max(self._slots, min(size, MIDDLE_BUCKET))}:
                lowered = jax.jit(_logits).lower(model.params.head, batch.rows, hidden, np.zeros(width, np.int32))
                self._heads[size, width] = lowered.compile()

    def forward(self, chunks: Sequence[Chunk]) -> jax.Array:
        """The hidden states of the chunks' tokens, one after the other, then padding."""
        size = self._buckets[bisect.bisect_left(self._buckets, sum(len(chunk.tokens) for chunk in chunks))]
        batch = pack(chunks, size, self._slots, self.pages, self._model.backend)
        hidden, self._pools = self._trunks[size](self._weights, self._pools, batch)
        return hidden

    def logits(self, hidden: jax.Array, rows: Sequence[int]) -> jax.Array:
        """The logits of some rows, padded: to the number of slots if that is enough, else to at most MIDDLE_BUCKET."""
        width = self._slots if len(rows) <= self._slots else min(len(hidden), MIDDLE_BUCKET)
        chosen = np.zeros(width, np.int32)
        chosen[: len(rows)] = rows
        count = Rows(np.array(len(rows), np.int32), self._model.backend)
        return self._heads[len(hidden), width](self._model.params.head, count, hidden, chosen)
