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

from pallas_kernels.threads.arithmetic import byte_value, widen

UNIT = 64
BLOCK = "block"  # the one field that all the units of a block share


class Grouping(NamedTuple):
    """How many scales a unit has, and whether it has as many floors."""

    groups: int
    has_floors: bool


class Codes(NamedTuple):
    """A weight is scale * (code - zero) - floor, where 2 or 4 equal groups each have a scale and a floor."""

    words: Sequence[jax.Array]  # 16, of four unsigned bytes
    zero: int
    scales: Sequence[jax.Array]
    floors: Sequence[jax.Array] | None = None

    @property
    def grouping(self) -> Grouping:
        return Grouping(len(self.scales), self.floors is not None)

    def zero_unless(self, condition: jax.Array) -> "Codes":
        """Weights that are all 0 where the condition fails."""
        scales, floors = jax.tree.map(lambda factor: jnp.where(condition, factor, 0), (self.scales, self.floors))
        return self._replace(scales=scales, floors=floors)

    def floats(self) -> list[jax.Array]:
        def weight(index: int) -> jax.Array:
            group = index * len(self.scales) // UNIT
            value = byte_value(self.words[index // 4], index % 4, self.zero) * self.scales[group]
            return value - self.floors[group] if self.floors else value

        return list(map(weight, range(UNIT)))


class Floats(NamedTuple):
    words: Sequence[jax.Array]
    type: str

    def floats(self) -> list[jax.Array]:
        if self.type == "f32":
            return [jax.lax.bitcast_convert_type(word, jnp.float32) for word in self.words]
        return [widen(word, which, self.type) for word in self.words for which in range(2)]


class BitFields:
    """A unit's fields in a thread's registers."""

    def __init__(self, places: Mapping[str, range], registers: Mapping[int, jax.Array], table: Any) -> None:
        """`places` has each field's bytes, and `registers` the first byte of each register."""
        self._places, self._registers, self.table = places, registers, table

    def words(self, name: str) -> list[jax.Array]:
        return [self._registers[start] for start in self._places[name][::4]]

    def bits(self, name: str, at: int, count: int, signed: bool = False) -> jax.Array:
        register, shift = self._find(name, at)
        if signed:
            return register << (32 - shift - count) >> (32 - count)
        return register >> shift & ((1 << count) - 1)

    def number(self, name: str, at: int, count: int, signed: bool = False) -> jax.Array:
        return self.bits(name, at, count, signed).astype(jnp.float32)

    def half(self, name: str, index: int = 0) -> jax.Array:
        register, shift = self._find(name, 16 * index)
        return widen(register, shift // 16)

    def _find(self, name: str, at: int) -> tuple[jax.Array, int]:
        at += 8 * self._places[name].start
        start = max(start for start in self._registers if 8 * start <= at)
        return self._registers[start], at - 8 * start


@dataclass(frozen=True, eq=False)
class KernelFormat:
    block_size: int
    block_bytes: int
    # uint8 [blocks, bytes] -> uint8 [blocks, some] by name. Fields of whole words come first.
    split: Callable[[jax.Array], dict[str, jax.Array]]
    unpack: Callable[[BitFields], Codes | Floats]
    table: Callable[[], np.ndarray | None] = lambda: None  # int32, for `BitFields.table`

    @property
    def quantized(self) -> bool:
        return self.block_size > 1


def cut(blocks: jax.Array, *sizes: int) -> list[jax.Array]:
    return jnp.split(blocks, np.cumsum(sizes[:-1]), axis=1)


def unpacked(bytes: jax.Array, bits: int, run: int = 1) -> jax.Array:
    """Each `run` bytes give their lowest fields, then their next ones, and so on."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return (bytes.reshape(len(bytes), -1, 1, run) >> shifts & ((1 << bits) - 1)).reshape(len(bytes), -1)


def packed(fields: jax.Array, bits: int, run: int = 1) -> jax.Array:
    """The inverse of `unpacked`."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    parts = (fields.reshape(len(fields), -1, len(shifts), run) & ((1 << bits) - 1)) << shifts
    return parts.sum(axis=2, dtype=jnp.uint8).reshape(len(fields), -1)
