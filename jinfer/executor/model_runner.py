"""Runs a model's forward pass: it packs chunks into a padded batch, and passes that through the pipeline stages."""

import collections
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jinfer.devices.devices import DeviceGroup
from jinfer.executor.inputs import SequenceView
from jinfer.executor.mesh import DeviceMesh, DeviceStorage
from jinfer.executor.stage import Bucket, PipelineStage, StageCache, split_into_stages
from jinfer.models.decoder import ModelCache, Params, commit, rules_of
from jinfer.models.draft.head import EXCLUDED
from jinfer.models.layers.lm_head import LMHead
from jinfer.ops.batch import Array, Batch, BatchRows, Chunk, ImageEmbeddings, count_decoding, pack, pack_images
from jinfer.ops.token_buffer import UNREAD, DeviceTokenBuffer, fill_unread, trim_to_accepted
from jinfer.planner.device_map import DeviceMap
from jinfer.planner.plan import LOGIT_ROWS, Plan

_SMALL_PREFILL = 64  # the size of a second prefill bucket, where padding costs time


def known_chunk(sequence: SequenceView, tokens: Sequence[int], start: int, tentative: bool = False) -> Chunk:
    """Returns a chunk of tokens that the host knows, from position `start` on."""
    offsets = sequence.mrope.offsets(start, start + len(tokens)) if sequence.mrope else 0
    return Chunk(tokens, start, sequence.page_table.page_ids, sequence.slot, tentative, offsets)


def unread_chunk(sequence: SequenceView, count: int, depth: int = 0, tentative: bool = False) -> Chunk:
    """Returns a chunk of tokens that only the device's token buffer has, from `depth` after its cursor on."""
    offset = sequence.mrope.shift if sequence.mrope else 0
    return Chunk([UNREAD] * count, depth, sequence.page_table.page_ids, sequence.slot, tentative, offset)


class BatchBuilder:
    """Packs chunks into padded batches. `sampler_mesh` has the token buffer, which fills in unread tokens."""

    def __init__(self, plan: Plan, sampler_mesh: DeviceMesh) -> None:
        self.sampler_mesh = sampler_mesh
        self._slots = plan.parallel
        self._pages = plan.pages
        self._context = plan.context
        self._feed_programs: dict[int, Any] = {}

    def pack(self, chunks: Sequence[Chunk], bucket: Bucket, mesh: DeviceMesh) -> Batch:
        backend = mesh.backend if bucket.decoding else mesh.prefill_backend
        return pack(chunks, bucket.size, self._slots, self._pages, backend, not bucket.decoding)

    def compile_feed(self, bucket: Bucket) -> None:
        """Compiles `feed` for a bucket whose batches may have unread tokens."""
        fields = _fed_fields(self.pack([], bucket, self.sampler_mesh))
        token_buffer = DeviceTokenBuffer.shapes(self._slots, self._context)
        self._feed_programs[bucket.size] = self.sampler_mesh.compile(_feed, fields, token_buffer).run

    def feed(self, chunks: Sequence[Chunk], bucket: Bucket, token_buffer: DeviceTokenBuffer) -> Any:
        """Returns those fields of the chunks' batch that depend on unread tokens, as device arrays."""
        fields = _fed_fields(self.pack(chunks, bucket, self.sampler_mesh))
        return self._feed_programs[bucket.size](fields, token_buffer)


class MeshBatches:
    """One step's batch, in the form that each mesh takes it. A `token_buffer` is needed if any chunk is unread."""

    def __init__(
        self, builder: BatchBuilder, chunks: Sequence[Chunk], bucket: Bucket, token_buffer: DeviceTokenBuffer | None
    ) -> None:
        self.bucket = bucket
        self._builder = builder
        self._chunks = chunks
        self._batches: dict[DeviceMesh, Batch] = {}
        self._fed = builder.feed(chunks, bucket, token_buffer) if token_buffer else None

    def on(self, mesh: DeviceMesh, upload: bool = False) -> Batch:
        """Returns the batch for a mesh. It is worth an `upload` where several programs will read it."""
        if mesh not in self._batches:
            batch = self._builder.pack(self._chunks, self.bucket, mesh)
            if self._fed:
                batch = batch.replace(**mesh.take(self._fed, self._builder.sampler_mesh))
            self._batches[mesh] = mesh.put(batch) if upload else batch
        return self._batches[mesh]


@dataclass
class StepTrace:
    """The stages that a batch has passed, by which a fault is traced to its mesh."""

    rows: int = 0
    meshes: list[DeviceMesh] = field(default_factory=list)  # of each stage that has been begun
    results: dict[DeviceMesh, jax.Array | None] = field(default_factory=dict)  # of its last stage, once dispatched


class ModelOutput(NamedTuple):
    """What a forward pass leaves on the devices."""

    batches: MeshBatches
    hidden: jax.Array  # [T, D], on the LM head's mesh
    taps: dict[int, tuple[jax.Array, DeviceMesh]]  # as in `Activations`, each with its mesh
    saved: dict[int, list[jax.Array]]  # as in `Activations`
    image_embeddings: ImageEmbeddings | None  # on the host, if the batch had images


class ModelRunner:
    """Owns a model's compiled programs, one for each bucket, and its KV cache and recurrent state.

    The target model verifies drafts and sees images, and a draft model does neither. `shapes` has the cache of one
    device of each group.
    """

    def __init__(
        self,
        params: Params,
        device_map: DeviceMap,
        shapes: Mapping[DeviceGroup, ModelCache],
        meshes: Mapping[DeviceGroup, DeviceMesh],
        plan: Plan,
        is_target: bool,
    ) -> None:
        self._plan = plan
        self._head = params.head
        self._head_mesh = meshes[device_map.head]
        self._logit_widths = (*plan.decoding_rows, LOGIT_ROWS)
        self.batch_builder = BatchBuilder(plan, meshes[plan.device_map.head])
        self._caches: dict[DeviceMesh, StageCache] = {}
        for group, cache in shapes.items():
            mesh = meshes[group]
            self._caches[mesh] = StageCache(DeviceStorage(cache.kv, mesh), DeviceStorage(cache.states, mesh))
        self.kv_caches = [cache.kv for cache in self._caches.values()]
        self.states = [cache.states for cache in self._caches.values()]
        taps = {tap for file in plan.drafters for tap in file.taps} if is_target else set()
        self.stages = [
            PipelineStage(params, sublayers, meshes[group], self._caches[meshes[group]], taps)
            for group, sublayers in split_into_stages(device_map, params)
        ]
        self._stage_counts = collections.Counter(stage.mesh for stage in self.stages)
        self._commit_rules = {
            mesh: rules_of(params, cache.states.tree)
            for mesh, cache in self._caches.items()
            if is_target and plan.speculates and cache.states.arrays
        }
        self.buckets = _choose_buckets(plan, list(meshes.values()))
        self._no_images = {  # the image embeddings of a prefill without images
            bucket: self.stages[0].mesh.put(pack_images([], bucket.size, plan.config.width))
            for bucket in self.buckets
            if is_target and plan.projector and not bucket.decoding
        }
        self.trace = StepTrace()  # of the last forward pass
        self._logits_programs: dict[tuple[int, int], Any] = {}
        self._check_programs: dict[Bucket, Any] = {}
        self._commit_programs: dict[tuple[Bucket, DeviceMesh], Any] = {}
        for bucket in self.buckets:
            self._compile(bucket, is_target)

    def forward(self, chunks: Sequence[Chunk], token_buffer: DeviceTokenBuffer | None, decoding: bool) -> ModelOutput:
        """Dispatches the chunks as one batch. The `token_buffer` has the unread tokens.

        Drafts must use the kernels for `decoding`. A batch in which each chunk is one token of text always does.
        """
        count = sum(len(chunk.tokens) for chunk in chunks)
        has_images = any(chunk.images for chunk in chunks)
        decoding = decoding or (count_decoding(chunks) == len(chunks) and not has_images)
        bucket = next(bucket for bucket in self.buckets if bucket.decoding == decoding and bucket.size >= count)
        batches = MeshBatches(self.batch_builder, chunks, bucket, token_buffer)
        image_embeddings = pack_images(chunks, bucket.size, self._plan.config.width) if has_images else None
        x: Any = image_embeddings or self._no_images.get(bucket)
        source = self.stages[0].mesh  # the mesh that has x
        taps: dict[int, tuple[jax.Array, DeviceMesh]] = {}
        saved: dict[int, list[jax.Array]] = {}
        self.trace = StepTrace(count)
        for stage in self.stages:
            mesh = stage.mesh
            self.trace.meshes.append(mesh)
            self.trace.results[mesh] = None
            batch = batches.on(mesh, upload=self._stage_counts[mesh] > 1)
            activations = stage.run(bucket, batch, mesh.take(x, source))
            x = activations.hidden
            source = mesh
            self.trace.results[mesh] = x
            for tap, array in activations.taps.items():
                taps[tap] = array, mesh
            saved |= activations.saved
        return ModelOutput(batches, self._head_mesh.take(x, source), taps, saved, image_embeddings)

    def commit(self, output: ModelOutput, token_buffer: DeviceTokenBuffer) -> None:
        """Advances the recurrent state over those rows of the tentative chunks that the verifier has accepted."""
        for mesh, rules in self._commit_rules.items():
            states = self._caches[mesh].states
            saved = {layer: output.saved[layer] for layer in rules}
            cursors = mesh.take(token_buffer.cursors, self.batch_builder.sampler_mesh)
            program = self._commit_programs[output.batches.bucket, mesh]
            states.tree = program(rules, saved, states.tree, output.batches.on(mesh), cursors)

    def logits(self, hidden: jax.Array, rows: Sequence[int]) -> jax.Array:
        """Returns the logits of some rows, on the sampler's mesh, padded to the first compiled width that fits."""
        width = self._logit_width(len(rows))
        padded = np.zeros(width, np.int32)
        padded[: len(rows)] = rows
        count = BatchRows(np.array(len(rows), np.int32), self._head_mesh.backend)
        logits: jax.Array = self._logits_programs[hidden.shape[0], width](self._head, count, hidden, padded)
        return self.batch_builder.sampler_mesh.take(logits, self._head_mesh)

    def find_faults(self, output: ModelOutput, rows: Sequence[int]) -> Callable[[], np.ndarray]:
        """Returns a function that waits, and says which of these rows, at most one for each sequence, are not finite.

        A prefill's rows stay on the device. Prompt chunks of one token run in a decoding bucket, which the host reads.
        """
        hidden = output.hidden
        if output.batches.bucket.decoding:
            return lambda: ~np.isfinite(np.asarray(hidden)[rows]).all(axis=1)
        padded = np.zeros(self._plan.parallel, np.int32)
        padded[: len(rows)] = rows
        is_faulty = self._check_programs[output.batches.bucket](hidden, padded)
        return lambda: np.asarray(is_faulty)[: len(rows)]

    def _compile(self, bucket: Bucket, is_target: bool) -> None:
        plan = self._plan
        if plan.lag or (bucket.decoding and plan.drafters):
            self.batch_builder.compile_feed(bucket)
        commits = bucket.decoding and bool(self._commit_rules)
        x: Any = self._no_images.get(bucket)
        saved: dict[int, list[jax.Array]] = {}
        for stage in self.stages:
            activations = stage.compile(bucket, self.batch_builder.pack([], bucket, stage.mesh), x, saves=commits)
            x = activations.hidden
            saved |= activations.saved
        if commits:
            self._compile_commits(bucket, saved)
        if is_target and not bucket.decoding:
            rows = np.zeros(plan.parallel, np.int32)
            self._check_programs[bucket] = self._head_mesh.compile(_are_not_finite, x, rows).run
        self._compile_logits(bucket, x)

    def _compile_commits(self, bucket: Bucket, saved: Mapping[int, list[jax.Array]]) -> None:
        cursors = DeviceTokenBuffer.shapes(self._plan.parallel, self._plan.context).cursors
        for mesh, rules in self._commit_rules.items():
            own_saved = {layer: saved[layer] for layer in rules}
            states = self._caches[mesh].states.tree
            batch = self.batch_builder.pack([], bucket, mesh)
            program = mesh.compile(_commit, rules, own_saved, states, batch, cursors, donate=(2,), sharded=True)
            self._commit_programs[bucket, mesh] = program.run

    def _compile_logits(self, bucket: Bucket, hidden: Any) -> None:
        function = _LogitsFunction(self._plan.config.vocab_size)
        count = BatchRows(np.array(0, np.int32), self._head_mesh.backend)
        max_rows = bucket.size if bucket.decoding else min(bucket.size, LOGIT_ROWS)
        for width in {self._logit_width(rows) for rows in range(1, 1 + max_rows)}:
            program = self._head_mesh.compile(function, self._head, count, hidden, np.zeros(width, np.int32))
            self._logits_programs[bucket.size, width] = program.run

    def _logit_width(self, rows: int) -> int:
        return next(width for width in self._logit_widths if width >= rows)


def _choose_buckets(plan: Plan, meshes: Sequence[DeviceMesh]) -> list[Bucket]:
    """Chooses the batch sizes to compile for, which are few where padding is cheap.

    Kernels skip the padding. It still costs a GPU its empty thread blocks, several devices the traffic between them,
    and verification the memory for what it saves.
    """
    skips_padding = len(meshes) == len(meshes[0].devices) == 1 and meshes[0].skips_padding
    padding_is_free = skips_padding and meshes[0].backend.has_free_padding and not (plan.state_bytes or plan.drafters)
    decoding_sizes = plan.decoding_rows[-1:] if padding_is_free else plan.decoding_rows
    buckets = {Bucket(min(size, plan.step_tokens), decoding=True) for size in decoding_sizes}
    buckets.add(Bucket(plan.step_tokens, decoding=False))
    if not skips_padding:
        buckets.add(Bucket(min(_SMALL_PREFILL, plan.step_tokens), decoding=False))
    return sorted(buckets)


@dataclass(frozen=True)
class _LogitsFunction:
    vocab_size: int  # the target's, since a draft model's vocabulary may be padded otherwise
    __name__ = "logits"

    def __call__(self, head: LMHead, count: BatchRows, hidden: jax.Array, rows: Array) -> jax.Array:
        logits = head(hidden[rows], count)[:, : self.vocab_size]
        missing = self.vocab_size - logits.shape[1]
        return jnp.pad(logits, ((0, 0), (0, missing)), constant_values=EXCLUDED) if missing else logits


def _are_not_finite(hidden: jax.Array, rows: Array) -> jax.Array:
    return ~jnp.isfinite(hidden[rows]).all(axis=1)


def _commit(rules: Any, saved: Any, states: Any, batch: Batch, cursors: jax.Array) -> Any:
    return commit(rules, saved, states, trim_to_accepted(batch, cursors, only_tentative=True))


def _fed_fields(batch: Batch) -> dict[str, Any]:
    return {"tokens": batch.tokens, "coordinates": batch.coordinates, "spans": batch.spans}


def _feed(fields: dict[str, Any], token_buffer: DeviceTokenBuffer) -> dict[str, Any]:
    return _fed_fields(fill_unread(Batch(**fields, pages=None, rows=None), token_buffer))  # type: ignore[arg-type]
