"""Descriptions of ops, as detailed as a back end needs to say whether it has a kernel for one."""

from typing import NamedTuple

from jinfer.weights.formats import Format


class OpSpec(NamedTuple):
    """An op with the sizes and types that its kernel depends on. Logs and `Model.fallbacks` show it as a string."""

    operation: str
    details: tuple[str, ...] = ()

    def __str__(self) -> str:
        return " ".join([self.operation, *self.details])


EXPERTS = OpSpec("experts")
STREAMS = OpSpec("streams")  # the ops of hyper-connections
SAMPLE = OpSpec("sample")


def matmul(format: Format) -> OpSpec:
    """Describes the products with a matrix of this format, and the look-up of its rows."""
    return OpSpec("matmul", (format.name,))


def attention(head_size: int, group: int, types: tuple[str, str], chosen_tokens: int = 0) -> OpSpec:
    """Describes attention with `group` query heads for each KV head, over a KV cache of these key and value types.

    Sparse attention reads `chosen_tokens` consecutive tokens for each choice of its indexer.
    """
    sparse = ("sparse", str(chosen_tokens)) if chosen_tokens else ()
    return OpSpec("attention", (str(head_size), str(group), *types, *sparse))


def indexer(size: int, group: int, key_type: str) -> OpSpec:
    """Describes sparse attention's indexer beside a KV cache whose keys have this type."""
    return OpSpec("indexer", (str(size), str(group), "f32" if key_type == "f32" else "f16"))


def delta(head_size: int, taps: int) -> OpSpec:
    """Describes a gated delta net whose convolution has so many taps."""
    return OpSpec("delta-net", (str(head_size), str(taps)))


def vision_attention(head_size: int) -> OpSpec:
    """Describes the attention among an image's patches."""
    return OpSpec("vision-attention", (str(head_size),))
