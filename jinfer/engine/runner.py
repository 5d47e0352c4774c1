"""A model's compiled programs, and the pool and the recurrent state that they work on."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jinfer.models.decoder import Cache, Params, Trace, commit, rules_of, trunk
from jinfer.models.layers import Head
from jinfer.models.model import Model
from jinfer.models.reader import EXCLUDED
from jinfer.ops.batch import Array, Batch, Chunk, Rows, count_decoding, pack
from jinfer.ops.storage import DeviceStorage
from jinfer.ops.tape import Tape, feed, kept
from jinfer.placement.plan import LOGIT_ROWS, Plan

Arrays = list[jax.Array]


@functools.partial(jax.jit, static_argnames="vocab_size")
def _logits(head: Head, rows: Rows, hidden: jax.Array, chosen: Array, vocab_size: int) -> jax.Array:
    """A draft model's vocabulary may be padded otherwise than the target's."""
    logits = head(hidden[chosen], rows)[:, :vocab_size]
    lacking = vocab_size - logits.shape[1]
    return jnp.pad(logits, ((0, 0), (0, lacking)), constant_values=EXCLUDED) if lacking else logits


@jax.jit
def _feed(batch: Batch, tape: Tape) -> dict[str, Any]:
    fed = feed(batch, tape)
    return {"tokens": fed.tokens, "coordinates": fed.coordinates, "spans": fed.spans}


@functools.partial(jax.jit, donate_argnames="states")
def _commit(rules: Any, saved: Any, states: Any, batch: Batch, cursors: jax.Array) -> Any:
    return commit(rules, saved, states, kept(batch, cursors, only_tentative=True))


class Runner:
    """Every program is compiled here, once for each bucket of token counts. `params` are the model's or a drafter's."""

    def __init__(self, params: Params, shapes: Cache, model: Model, plan: Plan) -> None:
        self._head, self._model, self._plan = params.head, model, plan
        self.pools, self.states = (
            DeviceStorage(shapes.pools, model.backend),
            DeviceStorage(shapes.states, model.backend),
        )
        verifies = params is model.params and plan.speculates
        taps = [tap for file in plan.drafters for tap in file.taps] if verifies else []
        self._rules = rules_of(params) if verifies else {}
        # The large trees cross into the program as flat lists: walking them at each step costs a small model 5%.
        self._weights, params_tree = jax.tree.flatten(params)
        pools_tree, states_tree = self.pools.structure, self.states.structure

        @functools.partial(jax.jit, donate_argnames=("pools", "states"), static_argnames="saves")
        def step(weights: Arrays, pools: Arrays, states: Arrays, batch: Batch, saves: bool) -> tuple[Any, ...]:
            cache = Cache(jax.tree.unflatten(pools_tree, pools), jax.tree.unflatten(states_tree, states))
            trace, cache = trunk(jax.tree.unflatten(params_tree, weights), cache, batch, taps)
            trace = trace if saves else trace.replace(saved={})
            return trace, jax.tree.leaves(cache.pools), jax.tree.leaves(cache.states)

        # Kernels skip the padding, so on the CPU it costs them only memory.
        sizes = {plan.step_tokens} | (set() if model.skips_padding else {min(64, plan.step_tokens)})
        rows = plan.decoding_rows[-1:] if model.skips_padding and model.backend.native else plan.decoding_rows
        self._sizes = {True: sorted({min(size, plan.step_tokens) for size in rows}), False: sorted(sizes)}
        self.batches = [self._pack([], size, decoding) for decoding, each in self._sizes.items() for size in each]
        self._trunks, self._heads, self._feeds, self._commits = {}, {}, {}, {}
        tape = Tape.shapes(plan.parallel, plan.context)
        for index, batch in enumerate(self.batches):
            bucket, size, decoding = batch.bucket, len(batch.tokens), index < len(self._sizes[True])
            saves = decoding and bool(self._rules)
            program = step.lower(self._weights, self.pools.arrays, self.states.arrays, batch, saves).compile()
            self._trunks[bucket, decoding] = program
            trace = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), program.out_info[0])
            if plan.lag or (decoding and plan.drafters):
                self._feeds[bucket] = _feed.lower(batch, tape).compile()
            if saves:
                self._commits[bucket] = _commit.lower(
                    self._rules, trace.saved, shapes.states, batch, tape.cursors
                ).compile()
            for width in {self._width(count) for count in range(1, 1 + (size if decoding else min(size, LOGIT_ROWS)))}:
                chosen, count = np.zeros(width, np.int32), Rows(np.array(0, np.int32), model.backend)
                self._heads[size, width] = _logits.lower(
                    params.head, count, trace.hidden, chosen, model.config.vocab_size
                ).compile()

    def forward(self, chunks: Sequence[Chunk], tape: Tape | None, decoding: bool) -> tuple[Batch, Trace]:
        """Runs the chunks' tokens, one after the other. The `tape` has the unread ones.

        Chunks of one token always take the kernels for `decoding`, and drafts must.
        """
        decoding = decoding or count_decoding(chunks) == len(chunks)
        count = sum(len(chunk.tokens) for chunk in chunks)
        batch = self._pack(chunks, next(size for size in self._sizes[decoding] if size >= count), decoding)
        if tape:
            batch = batch.replace(**self._feeds[batch.bucket](batch, tape))
        trace, self.pools.arrays, self.states.arrays = self._trunks[batch.bucket, decoding](
            self._weights, self.pools.arrays, self.states.arrays, batch
        )
        return batch, trace

    def commit(self, batch: Batch, trace: Trace, tape: Tape) -> None:
        """Advances the recurrent state over those rows of the batch's tentative spans that the verifier let stand."""
        if self._rules:
            program = self._commits[batch.bucket]
            self.states.tree = program(self._rules, trace.saved, self.states.tree, batch, tape.cursors)

    def logits(self, hidden: jax.Array, rows: Sequence[int]) -> jax.Array:
        """The logits of some rows, padded to one of the plan's `decoding_rows` if that is enough."""
        chosen = np.zeros(self._width(len(rows)), np.int32)
        chosen[: len(rows)] = rows
        count = Rows(np.array(len(rows), np.int32), self._model.backend)
        return self._heads[len(hidden), len(chosen)](self._head, count, hidden, chosen)

    def _width(self, rows: int) -> int:
        return next(width for width in (*self._plan.decoding_rows, LOGIT_ROWS) if width >= rows)

    def _pack(self, chunks: Sequence[Chunk], size: int, decoding: bool) -> Batch:
        backend = self._model.backend if decoding else self._model.prefill_backend
        return pack(chunks, size, self._plan.parallel, self._plan.pages, backend, not decoding)
