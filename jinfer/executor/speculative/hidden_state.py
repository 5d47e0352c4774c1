"""Drafts with weights that read the target's hidden states: MTP and DFlash. Nothing here waits for the device."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jinfer.executor.batches import BatchBuilder, Bucket, MeshBatches
from jinfer.executor.mesh import DeviceMesh
from jinfer.executor.speculative.drafter import ForwardOutput, Lengths, ModelDrafter, SequenceView, unread
from jinfer.executor.storage import DeviceStorage
from jinfer.models.decoder import ModelCache
from jinfer.models.draft.drafters import MTP
from jinfer.models.draft.head import DraftHead
from jinfer.ops.batch import Batch, ImageEmbeddings, overlay_of
from jinfer.ops.token_buffer import DeviceTokenBuffer, kept
from jinfer.planner.plan import Plan


def follow(
    reader: DraftHead,
    cache: ModelCache,
    taps: Sequence[jax.Array],
    batch: Batch,
    cursors: jax.Array,
    overlay: ImageEmbeddings | None,
) -> ModelCache:
    return reader.extend(cache, taps, kept(batch, cursors), overlay)


def begin(reader: DraftHead, cache: ModelCache, batch: Batch) -> tuple[Any, ModelCache]:
    return reader.start_draft(cache, batch)


def guess(reader: DraftHead, cache: ModelCache, thought: Any, batch: Batch, depth: jax.Array) -> tuple[Any, ...]:
    return reader.draft_step(cache, thought, batch, depth)


class HiddenStateDrafter(ModelDrafter):
    needs_tokens = False

    def __init__(
        self,
        reader: DraftHead,
        index: int,
        mesh: DeviceMesh,
        packer: BatchBuilder,
        plan: Plan,
        lengths: Lengths,
        buckets: list[Bucket],
    ) -> None:
        """It is the plan's drafter number `index`, and follows a target that runs these `buckets`."""
        super().__init__(plan.parallel, lengths)
        self._reader, self._mesh, self._packer, self._taps = reader, mesh, packer, plan.drafters[index].taps
        shapes, self._thought = plan.drafter_shapes(index), None
        self.pools, self.states = [DeviceStorage(shapes.kv, mesh)], [DeviceStorage(shapes.states, mesh)]
        cursors, self._follows = DeviceTokenBuffer.shapes(plan.parallel, plan.context).cursors, {}
        self._blanks = {  # the overlays of a prefill without images
            bucket: mesh.put(overlay_of([], bucket.size, plan.config.width))
            for bucket in buckets
            if plan.projector and plan.drafters[index].kind == MTP and not bucket.decoding
        }
        for bucket in buckets:
            taps = [jax.ShapeDtypeStruct((bucket.size, plan.config.residual_width), np.float32)] * len(self._taps)
            followed = taps, packer.pack([], bucket, mesh), cursors, self._blanks.get(bucket)
            self._follows[bucket] = mesh.compile(follow, reader, self._cache, *followed, donate=(1,), sharded=True).run

        self._block = Bucket(min(plan.verifying_rows, plan.parallel * (1 + lengths.most)), True)
        self._rows = Bucket(plan.parallel, True)
        block, rows = (packer.pack([], bucket, mesh) for bucket in (self._block, self._rows))
        self._begin = mesh.compile(begin, reader, self._cache, block, donate=(1,), sharded=True)
        inputs = reader, self._cache, self._begin.results[0], rows, np.int32(0)
        self._guess = mesh.compile(guess, *inputs, donate=(1, 2), sharded=(False, True, True))
        for bucket in (self._block, self._rows):
            packer.allow_unread(bucket)

    def begin(self, texts: Sequence[SequenceView], lengths: Sequence[int], tape: DeviceTokenBuffer) -> None:
        chunks = [unread(text, 1 + n, 0) for text, n in zip(texts, lengths, strict=True)]
        batch = MeshBatches(self._packer, chunks, self._block, tape).on(self._mesh)
        self._thought, self._cache = self._begin.run(self._reader, self._cache, batch)

    def logits(self, texts: Sequence[SequenceView], depth: int, tape: DeviceTokenBuffer) -> jax.Array:
        chunks = [unread(text, 1, depth) for text in texts]
        batch = MeshBatches(self._packer, chunks, self._rows, tape).on(self._mesh)
        logits: jax.Array
        logits, self._thought, self._cache = self._guess.run(
            self._reader, self._cache, self._thought, batch, np.int32(depth)
        )
        return self._packer.home.take(logits, self._mesh)

    def follow(self, run: ForwardOutput, tape: DeviceTokenBuffer) -> None:
        taps, batch = [self._mesh.take(*run.taps[tap]) for tap in self._taps], run.batches.on(self._mesh)
        cursors = self._mesh.take(tape.cursors, self._packer.home)
        overlay = (blank := self._blanks.get(run.batches.bucket)) and (run.overlay or blank)
        self._cache = self._follows[run.batches.bucket](self._reader, self._cache, taps, batch, cursors, overlay)

    @property
    def _cache(self) -> ModelCache:
        return ModelCache(self.pools[0].tree, self.states[0].tree)

    @_cache.setter
    def _cache(self, cache: ModelCache) -> None:
        self.pools[0].tree, self.states[0].tree = cache.kv, cache.states
