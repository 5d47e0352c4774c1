"""The interface of a back end. The implementations are in `jinfer.backends`."""

from collections.abc import Hashable, Sequence
from typing import Any, Protocol, Self

import jax
import numpy as np

from jinfer.ops.attention import AttentionMask
from jinfer.ops.batch import Array, Batch, BatchRows
from jinfer.ops.delta import DeltaNetState, DeltaRule
from jinfer.ops.kv_cache import IndexerCache, KVCache
from jinfer.ops.matrix import Linear, QKNorms, RMSNorm, WeightMatrix
from jinfer.ops.moe import Experts
from jinfer.ops.ngrams import Convolution, Hashes, HostTable
from jinfer.ops.op_spec import OpSpec
from jinfer.ops.patches import Prologue
from jinfer.ops.rope import Rope, Rotation
from jinfer.ops.sample import SamplerState
from jinfer.weights.formats import Format


class Backend(Hashable, Protocol):
    """A set of kernels. It is frozen and hashable, because it is a static part of every batch.

    A new back end subclasses `ReferenceBackend`, and overrides the ops that it has kernels for.
    """

    @property
    def name(self) -> str:
        """The name that JINFER_KERNELS takes. Saved conversations depend on it."""

    @property
    def threads(self) -> int: ...

    @property
    def maps_weights(self) -> bool:
        """Whether its kernels read weights where they lie in the mapped file, so that none is copied."""

    @property
    def has_free_padding(self) -> bool:
        """Whether its kernels spend nothing on padding. A GPU's still launch empty blocks."""

    @property
    def has_prefill_kernels(self) -> bool:
        """Whether the rows of a prefill take other kernels than those that decode."""

    def supports(self, op: OpSpec) -> bool:
        """Tells whether a kernel runs this op. If none does, the reference runs it."""

    def checked(self, ops: Sequence[OpSpec], device: Any = None) -> Self:
        """Returns the back end with only those kernels for `ops` that work on the device."""

    def with_threads(self, threads: int) -> Self:
        """Returns the back end with so many threads, if that number is positive."""

    def to_json(self) -> dict[str, Any]:
        """Describes all but the threads, for `backend_from_json` on another host."""

    # Memory. The first three need no device.

    def weight_bytes(self, format: Format, shape: tuple[int, int]) -> int:
        """Returns the size of a matrix after `place`."""

    def stored_shape(self, format: Format, shape: tuple[int, int], offset: int = 0) -> tuple[int, ...]:
        """Returns the shape of a matrix's `data` after `place`."""

    def attention_bytes(self, decoding_rows: int, prefill_rows: int, head_size: int) -> int:
        """Returns the size of attention's partial results in a batch that decodes, or in a prefill."""

    def place(
        self, data: np.ndarray, format: Format, shape: tuple[int, int], offset: int = 0, device: Any = None
    ) -> WeightMatrix:
        """Puts a file's bytes on the device, in the layout that the kernels read."""

    def reserve(self, shapes: Any) -> Any:
        """Allocates a tree of arrays, which hold anything until they are written."""

    def take_row(self, arrays: Sequence[jax.Array], index: Array) -> list[jax.Array]:
        """Copies one row out of each array."""

    def put_row(self, arrays: Sequence[jax.Array], index: Array, rows: Sequence[Array]) -> list[jax.Array]:
        """Replaces one row of each array."""

    # The ops. The function of the same name in this package defines each.

    def embed_rows(self, table: WeightMatrix, ids: Array, rows: BatchRows) -> jax.Array: ...

    def linear(
        self,
        x: jax.Array,
        norm: RMSNorm,
        layers: Sequence[Linear],
        rows: BatchRows,
        gated: bool,
        residual: jax.Array | None,
        next_layer: Linear | None = None,
    ) -> Sequence[jax.Array]: ...

    def rotation_of(self, rope: Rope, batch: Batch) -> Rotation: ...

    def attention(
        self,
        q: jax.Array | None,
        k: jax.Array,
        v: jax.Array,
        norms: QKNorms,
        rotation: Rotation,
        cache: KVCache,
        batch: Batch,
        gated: bool,
        mask: AttentionMask,
        chosen: jax.Array | None,
    ) -> tuple[Any, KVCache]: ...

    def indexer(
        self,
        q: jax.Array | None,
        k: jax.Array,
        norms: QKNorms,
        rotation: Rotation,
        index: IndexerCache,
        batch: Batch,
        most: int,
    ) -> tuple[Any, IndexerCache]: ...

    def delta_net(
        self,
        mixed: jax.Array,
        gate: jax.Array | None,
        beta: jax.Array,
        alpha: jax.Array,
        rule: DeltaRule,
        states: DeltaNetState,
        batch: Batch,
        next_layer: Linear | None = None,
    ) -> tuple[Any, DeltaNetState]: ...

    def moe(
        self,
        x: jax.Array,
        norm: RMSNorm,
        router: jax.Array,
        experts: Experts,
        shared: jax.Array,
        shared_logit: jax.Array,
        rows: BatchRows,
        adds_input: bool,
    ) -> jax.Array: ...

    def dot_streams(self, a: jax.Array, b: jax.Array, streams: int, rows: BatchRows) -> jax.Array: ...

    def open_streams(
        self, x: jax.Array, norm: RMSNorm, inject: jax.Array | None, streams: int, rows: BatchRows
    ) -> tuple[jax.Array, jax.Array | None]: ...

    def scaled_silu(self, x: jax.Array, scale: float, rows: BatchRows) -> jax.Array: ...

    def blend_streams(self, y: jax.Array, gates: jax.Array, streams: int, rows: BatchRows) -> jax.Array: ...

    def add_to_streams(self, x: jax.Array, shares: jax.Array, result: jax.Array, rows: BatchRows) -> jax.Array: ...

    def slide(self, window: jax.Array, x: Array, batch: Batch) -> jax.Array: ...

    def embed_ngrams(
        self, table: WeightMatrix | HostTable, hashes: Hashes, last: jax.Array, batch: Batch
    ) -> tuple[jax.Array, jax.Array]: ...

    def add_ngrams(
        self, x: jax.Array, keys: jax.Array, value: jax.Array, convolution: Convolution, window: jax.Array, batch: Batch
    ) -> tuple[jax.Array, jax.Array, jax.Array]: ...

    def vision_linear(
        self,
        x: jax.Array,
        prologue: Prologue,
        layers: Sequence[Linear],
        rows: BatchRows,
        residual: jax.Array | None = None,
    ) -> Sequence[jax.Array]: ...

    def vision_attention(
        self, q: jax.Array, k: jax.Array, v: jax.Array, heads: int, angles: jax.Array | None, rows: BatchRows
    ) -> jax.Array: ...

    def sample(
        self, logits: jax.Array, rows: Array, masks: Array, state: SamplerState, short: bool = False
    ) -> jax.Array: ...

    def logprobs(self, logits: jax.Array, tokens: Array) -> tuple[jax.Array, jax.Array]: ...
