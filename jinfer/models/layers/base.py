"""What the spec of every sublayer can say about it, from a header alone."""

import abc
from typing import Any, NamedTuple

from jinfer.models.layers.rope import RopeSpec
from jinfer.models.tensors import TensorScope
from jinfer.ops.op_spec import OpSpec

KVTypes = tuple[str, str]  # of the keys and of the values


class CacheSize(NamedTuple):
    """How large a cache is, and how many tensor-parallel devices share its heads."""

    pages: int
    slots: int
    kv_types: KVTypes
    devices: int = 1


class SublayerSpec(abc.ABC):
    """Describes half of a layer. A subclass is a frozen dataclass."""

    @abc.abstractmethod
    def tensors(self, scope: TensorScope) -> Any:
        """Gives the sublayer's pytree of weights, with a `TensorSpec` in place of each array."""

    def ops(self, kv_types: KVTypes, devices: int) -> list[OpSpec]:
        """Lists the ops that one of so many devices runs, apart from the matmuls, which follow from the tensors."""
        return []


class MixerSpec(SublayerSpec):
    """Describes the half of a layer that mixes tokens, and so keeps a KV cache or a recurrent state."""

    @abc.abstractmethod
    def cache_shapes(self, size: CacheSize) -> Any:
        """Gives one device's `KVCache` or recurrent state, with shapes in place of its arrays."""

    def rope_spec(self) -> RopeSpec | None:
        """Gives the RoPE whose angles the mixer takes, if it takes any."""
        return None
