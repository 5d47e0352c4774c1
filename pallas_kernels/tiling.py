"""How a matrix lies in a GPU's memory.

Eight rows make a tile. A unit's fields are cut into pieces of 16 bytes, and smaller ones for what is left. A tile
holds the first piece of all its units, as [unit, row], then the second, and so on, and last its blocks' own field.
So threads that take consecutive rows and units read consecutive memory, 128 bits each.
"""

import functools
import itertools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.formats import FORMATS
from pallas_kernels.formats.format import BLOCK, UNIT, BitFields, Codes, Floats, Grouping
from pallas_kernels.target import ceil_div, round_up
from pallas_kernels.threads.control import div_mod
from pallas_kernels.threads.memory import load

TILE = 8  # rows

Fetched = dict[int, jax.Array]  # a unit's registers, by the first byte that each holds


class Piece(NamedTuple):
    start: int  # among the unit's bytes
    size: int
    offset: int  # of its plane in the tile
    units: int  # that share it


class Layout(NamedTuple):
    units: int  # of a row
    fields: dict[str, range]  # the bytes of each among the unit's
    pieces: list[Piece]
    tile_bytes: int


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Tiled:
    """A matrix of `rows` rows. In a stack of them, number e starts at row `first + e * stride` of the data."""

    data: Any  # uint8 [tiles, bytes]
    format: str = field(metadata={"static": True})
    rows: int = field(metadata={"static": True})
    columns: int = field(metadata={"static": True})
    first: int = field(default=0, metadata={"static": True})
    stride: int = field(default=0, metadata={"static": True})

    @property
    def units(self) -> int:
        return ceil_div(self.columns, UNIT)

    @property
    def table(self) -> np.ndarray | None:
        return FORMATS[self.format].table()

    @property
    def grouping(self) -> Grouping:
        """The groups of a unit, if the format is quantized."""
        return _grouping_of(self.format)

    def read(self, table: Any, row: jax.Array, unit: jax.Array) -> Codes | Floats:
        """Loads and unpacks a unit of a row of the data, inside a kernel."""
        return self.unpack(table, self.fetch(row, unit))

    def fetch(self, row: jax.Array, unit: jax.Array) -> Fetched:
        """Starts a unit's loads, which have time to arrive until it is unpacked."""
        layout = layout_of(self.format, self.columns)
        tile, row_in_tile = div_mod(row, TILE)
        registers: Fetched = {}
        for start, size, offset, units in layout.pieces:
            index = tile * (layout.tile_bytes // size) + div_mod(unit, units)[0] * TILE + row_in_tile
            words = load(self.data, index, size, offset // size, once=True)
            registers |= dict(zip(itertools.count(start, 4), words))
        return registers

    def unpack(self, table: Any, registers: Fetched) -> Any:
        """Gives `Codes` if the format is quantized, and otherwise `Floats`."""
        fields = layout_of(self.format, self.columns).fields
        return FORMATS[self.format].unpack(BitFields(fields, registers, table))

    def data_row(self, expert: jax.Array, row: jax.Array) -> jax.Array:
        """Returns where a row of one matrix of the stack lies. The last row stands in for those past it."""
        return self.first + expert * self.stride + jnp.minimum(row, self.rows - 1)


@functools.cache
def layout_of(name: str, columns: int) -> Layout:
    format = FORMATS[name]
    units = ceil_div(columns, UNIT)
    sizes = _field_sizes(name)
    shared_size = sizes.pop(BLOCK, 0)
    fields = {}
    unit_size = 0
    for key, size in sizes.items():
        fields[key] = range(unit_size, unit_size + size * UNIT // format.block_size)
        unit_size = fields[key].stop
    fields[BLOCK] = range(unit_size, unit_size + shared_size)

    # Each piece's size, and the units that share it.
    cuts = [(16, 1)] * (unit_size // 16)
    cuts += [(size, 1) for size in (8, 4, 2, 1) if unit_size & size]
    if shared_size:
        cuts.append((shared_size, format.block_size // UNIT))
    pieces = []
    start = 0
    offset = 0
    for size, sharing in cuts:
        pieces.append(Piece(start, size, offset, sharing))
        start += size
        offset += units // sharing * TILE * size
    return Layout(units, fields, pieces, round_up(offset, 16))


def _field_sizes(name: str) -> dict[str, int]:
    """Returns the bytes of each field of one block, in the fields' order."""
    format = FORMATS[name]
    sizes: dict[str, int] = {}

    def measure(block: jax.Array) -> None:  # a result would come back with its keys sorted
        sizes.update({key: value.shape[1] for key, value in format.split(block).items()})

    jax.eval_shape(measure, jax.ShapeDtypeStruct((1, format.block_bytes), np.uint8))
    return sizes


@functools.cache
def _grouping_of(name: str) -> Grouping:
    def read_unit(data: jax.Array, table: jax.Array) -> Codes | Floats:
        return Tiled(jax.new_ref(data), name, TILE, 256).read(jax.new_ref(table), data[0], data[0])

    return jax.eval_shape(read_unit, *[jax.ShapeDtypeStruct((1,), np.int32)] * 2).grouping


def tiled_shape(name: str, rows: int, columns: int) -> tuple[int, int]:
    return ceil_div(rows, TILE), layout_of(name, columns).tile_bytes


def tile(blocks: jax.Array, name: str, columns: int) -> jax.Array:
    """Rearranges uint8 [rows, bytes of a row in the file] as uint8 [tiles, bytes]."""
    format = FORMATS[name]
    layout = layout_of(name, columns)
    row_bytes = layout.units * UNIT * format.block_bytes // format.block_size
    blocks = jnp.pad(blocks, ((0, -len(blocks) % TILE), (0, row_bytes - blocks.shape[1])))
    tiles = len(blocks) // TILE
    fields = format.split(blocks.reshape(-1, format.block_bytes))
    shared = fields.pop(BLOCK, blocks)
    units = jnp.concatenate([x.reshape(len(blocks), layout.units, -1) for x in fields.values()], axis=2)
    planes = []
    for piece in layout.pieces:
        plane = shared if piece.units > 1 else units[..., piece.start : piece.start + piece.size]
        planes.append(plane.reshape(tiles, TILE, -1, piece.size).swapaxes(1, 2).reshape(tiles, -1))
    data = jnp.hstack(planes)
    return jnp.pad(data, ((0, 0), (0, layout.tile_bytes - data.shape[1])))
