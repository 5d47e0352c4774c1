"""The model's compiled programs, and the pool and the recurrent state that they work on."""

import functools
from collections.abc import Sequence

import jax
import numpy as np

from jinfer.models.decoder import Cache, trunk
from jinfer.models.layers import Head
from jinfer.models.model import Model
from jinfer.ops.batch import Array, Batch, Chunk, Rows, count_decoding, pack
from jinfer.ops.buffers import reserve
from jinfer.ops.feed import feed
from jinfer.ops.storage import DeviceStorage
from jinfer.placement.plan import LOGIT_ROWS, Plan

Arrays = list[jax.Array]


@jax.jit
def _logits(head: Head, rows: Rows, hidden: jax.Array, chosen: Array) -> jax.Array:
    return head(hidden[chosen], rows)


class Runner:
    """Every program is compiled here, once for each bucket of token counts."""

    def __init__(self, model: Model, plan: Plan) -> None:
        self._model, self._plan = model, plan
        cache = jax.jit(functools.partial(reserve, plan.cache_shapes(), model.backend))()

        # The large trees cross into the program as flat lists: walking them at each step costs a small model 5%.
        self._weights, params_tree = jax.tree.flatten(model.params)
        (pools, pools_tree), (states, states_tree) = jax.tree.flatten(cache.pools), jax.tree.flatten(cache.states)
        self.pools, self.states = DeviceStorage(pools, model.backend), DeviceStorage(states, model.backend)

        @functools.partial(jax.jit, donate_argnames=("pools", "states"))
        def step(weights: Arrays, pools: Arrays, states: Arrays, batch: Batch) -> tuple[jax.Array, Arrays, Arrays]:
            cache = Cache(jax.tree.unflatten(pools_tree, pools), jax.tree.unflatten(states_tree, states))
            trace, cache = trunk(jax.tree.unflatten(params_tree, weights), cache, batch)
            return trace.hidden, jax.tree.leaves(cache.pools), jax.tree.leaves(cache.states)

        # Kernels skip the padding, so it costs them only memory. A bucket is a size, and whether it takes a prefill.
        sizes = [plan.step_tokens] + ([] if model.skips_padding else [64])
        self._decoding = min(plan.parallel, plan.step_tokens), False
        self._prefills = sorted({(min(size, plan.step_tokens), True) for size in sizes})
        self._trunks, self._heads, self._feeds = {}, {}, {}
        complete = jax.jit(functools.partial(feed, end_ids=model.tokenizer.end_ids, spare_slot=plan.state_slots - 1))
        history = jax.ShapeDtypeStruct((plan.parallel, plan.context), np.int32)
        for bucket in (self._decoding, *self._prefills):
            batch, size = self._pack([], *bucket), bucket[0]
            self._trunks[bucket] = step.lower(self._weights, pools, states, batch).compile()
            if plan.lag:
                self._feeds[bucket] = complete.lower(batch.tokens, batch.spans, history).compile()
            hidden = jax.ShapeDtypeStruct((size, model.config.width), np.float32)
            for width in {self._width(1), self._width(min(size, LOGIT_ROWS))}:
                chosen, count = np.zeros(width, np.int32), Rows(np.array(0, np.int32), model.backend)
                self._heads[size, width] = _logits.lower(model.params.head, count, hidden, chosen).compile()

    def forward(self, chunks: Sequence[Chunk], history: jax.Array | None = None) -> jax.Array:
        """The hidden states of the chunks' tokens, one after the other, then padding. `history` has the unread ones."""
        bucket = self._decoding
        if count_decoding(chunks) < len(chunks):
            count = sum(len(chunk.tokens) for chunk in chunks)
            bucket = next(bucket for bucket in self._prefills if bucket[0] >= count)
        batch = self._pack(chunks, *bucket)
        if history is not None:
            tokens, spans = self._feeds[bucket](batch.tokens, batch.spans, history)
            batch = batch.replace(tokens=tokens, spans=spans)
        hidden, self.pools.arrays, self.states.arrays = self._trunks[bucket](
            self._weights, self.pools.arrays, self.states.arrays, batch
        )
        return hidden

    def logits(self, hidden: jax.Array, rows: Sequence[int]) -> jax.Array:
        """The logits of some rows, padded to the number of slots if that is enough, and else to LOGIT_ROWS."""
        chosen = np.zeros(self._width(len(rows)), np.int32)
        chosen[: len(rows)] = rows
        count = Rows(np.array(len(rows), np.int32), self._model.backend)
        return self._heads[len(hidden), len(chosen)](self._model.params.head, count, hidden, chosen)

    def _width(self, rows: int) -> int:
        return self._plan.parallel if rows <= self._plan.parallel else LOGIT_ROWS

    def _pack(self, chunks: Sequence[Chunk], size: int, prefill: bool) -> Batch:
        backend = self._model.prefill_backend if prefill else self._model.backend
        return pack(chunks, size, self._plan.parallel, self._plan.pages, backend, prefill)
