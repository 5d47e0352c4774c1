"""The plain-JAX back end, which runs on any device and is the base class of the others."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jinfer.ops import hyper_connections, ngrams, patches
from jinfer.ops.attention import attention
from jinfer.ops.batch import Array
from jinfer.ops.delta import delta_net
from jinfer.ops.embed import embed_rows
from jinfer.ops.indexer import indexer
from jinfer.ops.linear import linear
from jinfer.ops.matrix import WeightMatrix
from jinfer.ops.moe import moe
from jinfer.ops.op_spec import OpSpec
from jinfer.ops.rope import rotation_of
from jinfer.ops.sample import logprobs, sample
from jinfer.ops.windows import slide
from jinfer.weights.formats import Format

REFERENCE = "reference"


def usable_processors() -> int:
    """Counts the processors that this process may run on. More threads than these could only take turns."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@dataclass(frozen=True, kw_only=True)
class ReferenceBackend:
    """Implements `Backend` with the reference of every op."""

    threads: int = 1

    maps_weights = False
    has_free_padding = False
    has_prefill_kernels = False

    @property
    def name(self) -> str:
        return REFERENCE

    def supports(self, op: OpSpec) -> bool:
        return False

    def checked(self, ops: Sequence[OpSpec], device: Any = None) -> Self:
        return self

    def with_threads(self, threads: int) -> Self:
        if threads <= 0:
            return self
        return replace(self, threads=min(threads, usable_processors()))

    def to_json(self) -> dict[str, Any]:
        return {"name": self.name}

    def weight_bytes(self, format: Format, shape: tuple[int, int]) -> int:
        return math.prod(self.stored_shape(format, shape))

    def stored_shape(self, format: Format, shape: tuple[int, int], offset: int = 0) -> tuple[int, ...]:
        rows, columns = shape
        return (offset + rows * format.size(columns),)

    def attention_bytes(self, decoding_rows: int, prefill_rows: int, head_size: int) -> int:
        return 0

    def place(
        self, data: np.ndarray, format: Format, shape: tuple[int, int], offset: int = 0, device: Any = None
    ) -> WeightMatrix:
        return WeightMatrix(jax.device_put(data, device), format, shape, offset)

    def reserve(self, shapes: Any) -> Any:
        return jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), shapes)

    def take_row(self, arrays: Sequence[jax.Array], index: Array) -> list[jax.Array]:
        return [array[index] for array in arrays]

    def put_row(self, arrays: Sequence[jax.Array], index: Array, rows: Sequence[Array]) -> list[jax.Array]:
        return [array.at[index].set(row) for array, row in zip(arrays, rows, strict=True)]

    embed_rows = staticmethod(embed_rows.reference)
    linear = staticmethod(linear.reference)
    rotation_of = staticmethod(rotation_of.reference)
    attention = staticmethod(attention.reference)
    indexer = staticmethod(indexer.reference)
    delta_net = staticmethod(delta_net.reference)
    moe = staticmethod(moe.reference)
    dot_streams = staticmethod(hyper_connections.dot_streams.reference)
    open_streams = staticmethod(hyper_connections.open_streams.reference)
    scaled_silu = staticmethod(hyper_connections.scaled_silu.reference)
    blend_streams = staticmethod(hyper_connections.blend_streams.reference)
    add_to_streams = staticmethod(hyper_connections.add_to_streams.reference)
    slide = staticmethod(slide.reference)
    embed_ngrams = staticmethod(ngrams.embed_ngrams.reference)
    add_ngrams = staticmethod(ngrams.add_ngrams.reference)
    vision_linear = staticmethod(patches.vision_linear.reference)
    vision_attention = staticmethod(patches.vision_attention.reference)
    sample = staticmethod(sample)
    logprobs = staticmethod(logprobs)
