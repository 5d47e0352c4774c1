"""Drafts with weights that read the target's hidden states: MTP and DFlash. Nothing here waits for the device."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jinfer.models.decoder import Cache, Trace
from jinfer.models.drafters import DraftFile
from jinfer.models.model import Model
from jinfer.models.reader import Reader
from jinfer.ops.batch import Array, Batch, Chunk, pack
from jinfer.ops.storage import DeviceStorage
from jinfer.ops.tape import Tape, feed, kept, unread
from jinfer.placement.plan import Plan
from jinfer.speculation.drafter import Lengths, ModelDrafter, Text


def follow(reader: Reader, cache: Cache, taps: Sequence[jax.Array], batch: Batch, cursors: jax.Array) -> Cache:
    return reader.follow(cache, taps, kept(batch, cursors))


def begin(reader: Reader, cache: Cache, batch: Batch, tape: Tape) -> tuple[Any, Cache]:
    return reader.begin(cache, feed(batch, tape))


def guess(reader: Reader, cache: Cache, thought: Any, batch: Batch, depth: Array, tape: Tape) -> tuple[Any, ...]:
    return reader.guess(cache, thought, feed(batch, tape), jax.numpy.asarray(depth))


class Reading(ModelDrafter):
    needs_tokens = False

    def __init__(
        self, reader: Reader, file: DraftFile, model: Model, plan: Plan, lengths: Lengths, batches: Sequence[Batch]
    ) -> None:
        """`batches` has one of each shape that the target runs."""
        super().__init__(plan.parallel, lengths)
        self._reader, self._taps, self._thought = reader, file.taps, None
        self._pack = functools.partial(pack, span_count=plan.parallel, table_width=plan.pages, backend=model.backend)
        self._rows, self._slots = min(plan.verifying_rows, plan.parallel * (1 + lengths.most)), plan.parallel
        shapes = file.cache_shapes(plan.pages, plan.state_slots, plan.kv_types)
        self.pools, self.states = (
            DeviceStorage(shapes.pools, model.backend),
            DeviceStorage(shapes.states, model.backend),
        )

        def compile(function: Any, *arguments: Any, donated: tuple[int, ...] = (1,)) -> Any:
            return jax.jit(function, donate_argnums=donated).lower(reader, shapes, *arguments).compile()

        tape, self._follows = Tape.shapes(plan.parallel, plan.context), {}
        for batch in batches:
            taps = [jax.ShapeDtypeStruct((len(batch.tokens), model.config.width), np.float32)] * len(file.taps)
            self._follows[batch.bucket] = compile(follow, taps, batch, tape.cursors)
        self._begin = compile(begin, self._batch([], self._rows), tape)
        thought = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), self._begin.out_info[0])
        self._guess = compile(guess, thought, self._batch([], self._slots), np.int32(0), tape, donated=(1, 2))

    def begin(self, texts: Sequence[Text], lengths: Sequence[int], tape: Tape) -> None:
        chunks = [unread(1 + n, 0, text.lease.places, text.slot) for text, n in zip(texts, lengths, strict=True)]
        self._thought, self._cache = self._begin(self._reader, self._cache, self._batch(chunks, self._rows), tape)

    def logits(self, texts: Sequence[Text], depth: int, tape: Tape) -> jax.Array:
        batch = self._batch([unread(1, depth, text.lease.places, text.slot) for text in texts], self._slots)
        logits: jax.Array
        logits, self._thought, self._cache = self._guess(
            self._reader, self._cache, self._thought, batch, np.int32(depth), tape
        )
        return logits

    def follow(self, batch: Batch, trace: Trace, tape: Tape) -> None:
        taps = [trace.taps[tap] for tap in self._taps]
        self._cache = self._follows[batch.bucket](self._reader, self._cache, taps, batch, tape.cursors)

    def _batch(self, chunks: Sequence[Chunk], size: int) -> Batch:
        return self._pack(chunks, size, prefill=False)

    @property
    def _cache(self) -> Cache:
        return Cache(self.pools.tree, self.states.tree)

    @_cache.setter
    def _cache(self, cache: Cache) -> None:
        self.pools.tree, self.states.tree = cache.pools, cache.states
