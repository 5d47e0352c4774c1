"""How a tensor type is described to the kernels.

A thread works on a unit: 64 consecutive weights of a row. A type says how a block's bytes become fields that divide
evenly among its units, which happens once at load, and how a thread unpacks one unit's fields.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.threads.arithmetic import as_float, byte_value, from_half

UNIT = 64
BLOCK = "block"  # the one field that all the units of a block share


class Grouping(NamedTuple):
    """How many scales a unit has, and whether it has as many mins."""

    groups: int
    has_mins: bool


class Codes(NamedTuple):
    """A quantized unit.

    A weight is scale * (code - zero_point) - min, where 2 or 4 equal groups each have a scale and a min.
    """

    words: Sequence[jax.Array]  # 16, of four unsigned bytes
    zero_point: int
    scales: Sequence[jax.Array]
    mins: Sequence[jax.Array] | None = None

    @property
    def grouping(self) -> Grouping:
        return Grouping(len(self.scales), self.mins is not None)

    def zero_unless(self, condition: jax.Array) -> "Codes":
        """Returns weights that are all 0 where the condition fails."""
        scales, mins = jax.tree.map(lambda factor: jnp.where(condition, factor, 0), (self.scales, self.mins))
        return self._replace(scales=scales, mins=mins)

    def floats(self) -> list[jax.Array]:
        def weight(index: int) -> jax.Array:
            group = index * len(self.scales) // UNIT
            value = byte_value(self.words[index // 4], index % 4, self.zero_point) * self.scales[group]
            return value - self.mins[group] if self.mins else value

        return list(map(weight, range(UNIT)))


class Floats(NamedTuple):
    """A unit that is not quantized."""

    words: Sequence[jax.Array]
    type: str

    def floats(self) -> list[jax.Array]:
        if self.type == "f32":
            return [as_float(bits) for bits in self.words]
        return [from_half(pair, half, self.type) for pair in self.words for half in range(2)]


class BitFields:
    """A unit's fields in a thread's registers."""

    def __init__(self, fields: Mapping[str, range], registers: Mapping[int, jax.Array], table: Any) -> None:
        """`fields` has each field's bytes, and `registers` the first byte of each register."""
        self._fields = fields
        self._registers = registers
        self.table = table

    def words(self, name: str) -> list[jax.Array]:
        return [self._registers[start] for start in self._fields[name][::4]]

    def bits(self, name: str, at: int, count: int, signed: bool = False) -> jax.Array:
        """Returns the `count` bits from bit `at` of a field on."""
        register, shift = self._find(name, at)
        if signed:
            return register << (32 - shift - count) >> (32 - count)
        return register >> shift & ((1 << count) - 1)

    def number(self, name: str, at: int, count: int, signed: bool = False) -> jax.Array:
        return self.bits(name, at, count, signed).astype(jnp.float32)

    def half(self, name: str, index: int = 0) -> jax.Array:
        """Returns one of a field's F16 numbers."""
        register, shift = self._find(name, 16 * index)
        return from_half(register, shift // 16)

    def _find(self, name: str, at: int) -> tuple[jax.Array, int]:
        at += 8 * self._fields[name].start
        start = max(start for start in self._registers if 8 * start <= at)
        return self._registers[start], at - 8 * start


@dataclass(frozen=True, eq=False)
class KernelFormat:
    """One tensor type, as the kernels read it."""

    block_size: int
    block_bytes: int
    # uint8 [blocks, bytes] -> uint8 [blocks, some] by name. Fields of whole words come first.
    split: Callable[[jax.Array], dict[str, jax.Array]]
    unpack: Callable[[BitFields], Codes | Floats]
    table: Callable[[], np.ndarray | None] = lambda: None  # int32, for `BitFields.table`

    @property
    def quantized(self) -> bool:
        return self.block_size > 1


def split_bytes(blocks: jax.Array, *sizes: int) -> list[jax.Array]:
    return jnp.split(blocks, np.cumsum(sizes[:-1]), axis=1)


def unpack_bits(bytes: jax.Array, bits: int, run: int = 1) -> jax.Array:
    """Gives each field of so many bits a byte: the lowest fields of each `run` bytes, then their next, and so on."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return (bytes.reshape(len(bytes), -1, 1, run) >> shifts & ((1 << bits) - 1)).reshape(len(bytes), -1)


def pack_bits(fields: jax.Array, bits: int, run: int = 1) -> jax.Array:
    """Undoes `unpack_bits`."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    parts = (fields.reshape(len(fields), -1, len(shifts), run) & ((1 << bits) - 1)) << shifts
    return parts.sum(axis=2, dtype=jnp.uint8).reshape(len(fields), -1)
