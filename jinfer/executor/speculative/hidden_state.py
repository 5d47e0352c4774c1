"""Drafts with a head that reads the target's hidden states: MTP and DFlash. Nothing here waits for the device."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jinfer.executor.inputs import SequenceView
from jinfer.executor.mesh import DeviceMesh, DeviceStorage
from jinfer.executor.model_runner import MeshBatches, ModelOutput, ModelRunner, unread_chunk
from jinfer.executor.speculative.drafter import DraftLengths, ModelDrafter
from jinfer.executor.stage import Bucket
from jinfer.models.decoder import ModelCache
from jinfer.models.draft.drafters import MTP
from jinfer.models.draft.head import DraftHead
from jinfer.ops.batch import Batch, ImageEmbeddings, pack_images
from jinfer.ops.token_buffer import DeviceTokenBuffer, trim_to_accepted
from jinfer.planner.plan import Plan


class HiddenStateDrafter(ModelDrafter):
    """Runs the `DraftHead` that is the plan's drafter number `index`, beside every forward pass of the `target`."""

    needs_tokens = False

    def __init__(
        self, head: DraftHead, index: int, mesh: DeviceMesh, target: ModelRunner, plan: Plan, lengths: DraftLengths
    ) -> None:
        super().__init__(plan.parallel, lengths)
        self._head = head
        self._mesh = mesh
        self._builder = target.batch_builder
        self._taps = plan.drafters[index].taps
        self._draft_state = None
        shapes = plan.drafter_shapes(index)
        self.kv_caches = [DeviceStorage(shapes.kv, mesh)]
        self.states = [DeviceStorage(shapes.states, mesh)]
        self._no_images = {  # the image embeddings of a prefill without images
            bucket: mesh.put(pack_images([], bucket.size, plan.config.width))
            for bucket in target.buckets
            if plan.projector and plan.drafters[index].kind == MTP and not bucket.decoding
        }
        self._extend_programs = {bucket: self._compile_extend(bucket, plan) for bucket in target.buckets}

        self._start_bucket = Bucket(min(plan.verifying_rows, plan.parallel * (1 + lengths.max)), decoding=True)
        batch = self._builder.pack([], self._start_bucket, mesh)
        self._start = mesh.compile(_start_draft, head, self._cache, batch, donate=(1,), sharded=True)
        self._builder.compile_feed(self._start_bucket)

        self._step_bucket = Bucket(plan.parallel, decoding=True)
        batch = self._builder.pack([], self._step_bucket, mesh)
        draft_state, _ = self._start.results
        inputs = head, self._cache, draft_state, batch, np.int32(0)
        self._step = mesh.compile(_draft_step, *inputs, donate=(1, 2), sharded=(False, True, True))
        self._builder.compile_feed(self._step_bucket)

    def start_draft(
        self, sequences: Sequence[SequenceView], lengths: Sequence[int], token_buffer: DeviceTokenBuffer
    ) -> None:
        chunks = [unread_chunk(sequence, 1 + length) for sequence, length in zip(sequences, lengths, strict=True)]
        batch = MeshBatches(self._builder, chunks, self._start_bucket, token_buffer).on(self._mesh)
        self._draft_state, self._cache = self._start.run(self._head, self._cache, batch)

    def logits(self, sequences: Sequence[SequenceView], depth: int, token_buffer: DeviceTokenBuffer) -> jax.Array:
        chunks = [unread_chunk(sequence, 1, depth) for sequence in sequences]
        batch = MeshBatches(self._builder, chunks, self._step_bucket, token_buffer).on(self._mesh)
        inputs = self._head, self._cache, self._draft_state, batch, np.int32(depth)
        logits: jax.Array
        logits, self._draft_state, self._cache = self._step.run(*inputs)
        return self._builder.sampler_mesh.take(logits, self._mesh)

    def extend(self, output: ModelOutput, token_buffer: DeviceTokenBuffer) -> None:
        bucket = output.batches.bucket
        taps = [self._mesh.take(*output.taps[tap]) for tap in self._taps]
        batch = output.batches.on(self._mesh)
        cursors = self._mesh.take(token_buffer.cursors, self._builder.sampler_mesh)
        images = None
        if bucket in self._no_images:
            images = output.image_embeddings or self._no_images[bucket]
        self._cache = self._extend_programs[bucket](self._head, self._cache, taps, batch, cursors, images)

    def _compile_extend(self, bucket: Bucket, plan: Plan) -> Any:
        taps = [jax.ShapeDtypeStruct((bucket.size, plan.config.residual_width), np.float32)] * len(self._taps)
        batch = self._builder.pack([], bucket, self._mesh)
        cursors = DeviceTokenBuffer.shapes(plan.parallel, plan.context).cursors
        inputs = self._head, self._cache, taps, batch, cursors, self._no_images.get(bucket)
        return self._mesh.compile(_extend, *inputs, donate=(1,), sharded=True).run

    @property
    def _cache(self) -> ModelCache:
        return ModelCache(self.kv_caches[0].tree, self.states[0].tree)

    @_cache.setter
    def _cache(self, cache: ModelCache) -> None:
        self.kv_caches[0].tree = cache.kv
        self.states[0].tree = cache.states


def _extend(
    head: DraftHead,
    cache: ModelCache,
    taps: Sequence[jax.Array],
    batch: Batch,
    cursors: jax.Array,
    images: ImageEmbeddings | None,
) -> ModelCache:
    return head.extend(cache, taps, trim_to_accepted(batch, cursors), images)


def _start_draft(head: DraftHead, cache: ModelCache, batch: Batch) -> tuple[Any, ModelCache]:
    return head.start_draft(cache, batch)


def _draft_step(head: DraftHead, cache: ModelCache, state: Any, batch: Batch, depth: jax.Array) -> tuple[Any, ...]:
    return head.draft_step(cache, state, batch, depth)
