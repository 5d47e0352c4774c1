"""A model's compiled programs, and the pools and the recurrent state that they work on."""

import collections
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jinfer.devices.devices import DeviceGroup
from jinfer.executor.batches import BatchBuilder, Bucket, MeshBatches
from jinfer.executor.mesh import DeviceMesh
from jinfer.executor.speculative.drafter import ForwardOutput
from jinfer.executor.stage import PipelineStage, StageCache, runs_of
from jinfer.executor.storage import DeviceStorage
from jinfer.models.decoder import ModelCache, Params, commit, rules_of
from jinfer.models.draft.head import EXCLUDED
from jinfer.models.layers.lm_head import LMHead
from jinfer.ops.batch import Array, Batch, BatchRows, Chunk, count_decoding, overlay_of
from jinfer.ops.token_buffer import DeviceTokenBuffer, kept
from jinfer.planner.device_map import DeviceMap
from jinfer.planner.plan import LOGIT_ROWS, Plan


@dataclass
class StepTrace:
    """The way that a step has come, by which a fault is traced to its mesh."""

    rows: int = 0
    meshes: list[DeviceMesh] = field(default_factory=list)  # of each stage that has been begun
    results: dict[DeviceMesh, jax.Array | None] = field(
        default_factory=dict
    )  # of each one's last, once it is dispatched


class ModelRunner:
    """Every program is compiled here, once for each bucket. It runs the model, which `verifies` any drafts and
    sees images, or a draft model. `shapes` has the cache of one device of each group."""

    def __init__(
        self,
        params: Params,
        layout: DeviceMap,
        shapes: Mapping[DeviceGroup, ModelCache],
        meshes: Mapping[DeviceGroup, DeviceMesh],
        plan: Plan,
        verifies: bool,
    ) -> None:
        self._plan, self._head, self._mesh = plan, params.head, meshes[layout.head]
        self.packer = BatchBuilder(plan, meshes[plan.device_map.head])
        self._memories = {
            meshes[group]: StageCache(*(DeviceStorage(part, meshes[group]) for part in (cache.kv, cache.states)))
            for group, cache in shapes.items()
        }
        self.pools, self.states = ([memory[kind] for memory in self._memories.values()] for kind in range(2))
        taps = {tap for file in plan.drafters for tap in file.taps if verifies}
        self.stages = [
            PipelineStage(params, blocks, meshes[group], self._memories[meshes[group]], taps)
            for group, blocks in runs_of(layout, params)
        ]
        self._visits = collections.Counter(stage.mesh for stage in self.stages)
        self._rules = {
            mesh: rules_of(params, memory.states.tree)
            for mesh, memory in self._memories.items()
            if verifies and plan.speculates and memory.states.arrays
        }
        self.buckets = _buckets(plan, list(meshes.values()))
        self._blanks = {  # the overlays of a prefill without images
            bucket: self.stages[0].mesh.put(overlay_of([], bucket.size, plan.config.width))
            for bucket in self.buckets
            if verifies and plan.projector and not bucket.decoding
        }
        self.trail = StepTrace()  # of the last step
        self._heads: dict[tuple[int, int], Any] = {}
        self._checks: dict[int, Any] = {}
        self._commits: dict[tuple[Bucket, DeviceMesh], Any] = {}
        for bucket in self.buckets:
            self._compile(bucket, verifies)

    def forward(self, chunks: Sequence[Chunk], tape: DeviceTokenBuffer | None, decoding: bool) -> ForwardOutput:
        """Runs the chunks' tokens, one after the other. The `tape` has the unread ones.

        Chunks of one token of text always take the kernels for `decoding`, and drafts must.
        """
        count, has_images = sum(len(chunk.tokens) for chunk in chunks), any(chunk.images for chunk in chunks)
        decoding = decoding or (count_decoding(chunks) == len(chunks) and not has_images)
        bucket = next(bucket for bucket in self.buckets if bucket.decoding == decoding and bucket.size >= count)
        batches, last = MeshBatches(self.packer, chunks, bucket, tape), self.stages[0].mesh
        overlay = overlay_of(chunks, bucket.size, self._plan.config.width) if has_images else None
        x: Any = overlay or self._blanks.get(bucket)
        taps: dict[int, tuple[jax.Array, DeviceMesh]] = {}
        saved: dict[int, list[jax.Array]] = {}
        self.trail = trail = StepTrace(count)
        for stage in self.stages:
            trail.meshes.append(mesh := stage.mesh)
            trail.results[mesh] = None
            trace = stage.run(bucket, batches.on(mesh, upload=self._visits[mesh] > 1), mesh.take(x, last))
            x, trail.results[mesh], last = trace.hidden, trace.hidden, mesh
            taps |= {tap: (array, mesh) for tap, array in trace.taps.items()}
            saved |= trace.saved
        return ForwardOutput(batches, self._mesh.take(trace.hidden, last), taps, saved, overlay)

    def commit(self, run: ForwardOutput, tape: DeviceTokenBuffer) -> None:
        """Advances the recurrent state over those rows of the tentative spans that the verifier has let stand."""
        for mesh, rules in self._rules.items():
            states, saved = self._memories[mesh].states, {layer: run.saved[layer] for layer in rules}
            program, cursors = self._commits[run.batches.bucket, mesh], mesh.take(tape.cursors, self.packer.home)
            states.tree = program(rules, saved, states.tree, run.batches.on(mesh), cursors)

    def logits(self, hidden: jax.Array, rows: Sequence[int]) -> jax.Array:
        """The logits of some rows, beside the tape, padded to one of the plan's `decoding_rows` if that is enough."""
        chosen = np.zeros(self._width(len(rows)), np.int32)
        chosen[: len(rows)] = rows
        count = BatchRows(np.array(len(rows), np.int32), self._mesh.backend)
        logits: jax.Array = self._heads[hidden.shape[0], len(chosen)](self._head, count, hidden, chosen)
        return self.packer.home.take(logits, self._mesh)

    def find_faults(self, hidden: jax.Array, rows: Sequence[int]) -> jax.Array:
        """Says which of these rows, at most one for each sequence, are not finite. The rows stay on the device."""
        chosen = np.zeros(self._plan.parallel, np.int32)
        chosen[: len(rows)] = rows
        found: jax.Array = self._checks[hidden.shape[0]](hidden, chosen)
        return found

    def _compile(self, bucket: Bucket, verifies: bool) -> None:
        plan = self._plan
        x: Any = self._blanks.get(bucket)
        saved: dict[int, list[jax.Array]] = {}
        if plan.lag or (bucket.decoding and plan.drafters):
            self.packer.allow_unread(bucket)
        for stage in self.stages:
            trace = stage.compile(
                bucket, self.packer.pack([], bucket, stage.mesh), x, bucket.decoding and bool(self._rules)
            )
            x, saved = trace.hidden, saved | trace.saved
        for mesh, rules in self._rules.items() if bucket.decoding else ():
            inputs = rules, {layer: saved[layer] for layer in rules}, self._memories[mesh].states.tree
            batch, cursors = (
                self.packer.pack([], bucket, mesh),
                DeviceTokenBuffer.shapes(plan.parallel, plan.context).cursors,
            )
            self._commits[bucket, mesh] = mesh.compile(_commit, *inputs, batch, cursors, donate=(2,), sharded=True).run
        if verifies:
            self._checks[bucket.size] = self._mesh.compile(_are_not_finite, x, np.zeros(plan.parallel, np.int32)).run
        count, head = BatchRows(np.array(0, np.int32), self._mesh.backend), _Logits(plan.config.vocab_size)
        for width in set(map(self._width, range(1, 1 + min(bucket.size, bucket.size * bucket.decoding or LOGIT_ROWS)))):
            self._heads[bucket.size, width] = self._mesh.compile(
                head, self._head, count, x, np.zeros(width, np.int32)
            ).run

    def _width(self, rows: int) -> int:
        return next(width for width in (*self._plan.decoding_rows, LOGIT_ROWS) if width >= rows)


def _buckets(plan: Plan, meshes: Sequence[DeviceMesh]) -> list[Bucket]:
    """Kernels skip the padding. It still costs a GPU its empty blocks, devices the traffic between them, and
    verifying the room for what it saves."""
    skips = len(meshes) == len(meshes[0].devices) == 1 and meshes[0].skips_padding
    is_free = skips and meshes[0].backend.has_free_padding and not (plan.state_bytes or plan.drafters)
    rows = plan.decoding_rows[-1:] if is_free else plan.decoding_rows
    sizes = [(size, True) for size in rows] + [(64, False)] * (not skips) + [(plan.step_tokens, False)]
    return sorted({Bucket(min(size, plan.step_tokens), decoding) for size, decoding in sizes})


@dataclass(frozen=True)
class _Logits:
    vocab_size: int  # the target's, since a draft model's may be padded otherwise
    __name__ = "logits"

    def __call__(self, head: LMHead, rows: BatchRows, hidden: jax.Array, chosen: Array) -> jax.Array:
        logits = head(hidden[chosen], rows)[:, : self.vocab_size]
        lacking = self.vocab_size - logits.shape[1]
        return jnp.pad(logits, ((0, 0), (0, lacking)), constant_values=EXCLUDED) if lacking else logits


def _are_not_finite(hidden: jax.Array, rows: Array) -> jax.Array:
    return ~jnp.isfinite(hidden[rows]).all(axis=1)


def _commit(rules: Any, saved: Any, states: Any, batch: Batch, cursors: jax.Array) -> Any:
    return commit(rules, saved, states, kept(batch, cursors, only_tentative=True))
