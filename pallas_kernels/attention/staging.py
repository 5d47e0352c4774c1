"""Keys and values on their way through shared memory to the tensor cores, so that a block reads each of them once.

The keys of a tile are cut into fragments of 16 dimensions, and its values into fragments of 16 tokens and 32
dimensions. A fragment is four `b` operands of `mma`. Each warp loads and decodes a quarter of the fragments, for all
warps to read. Tokens and dimensions go to the lanes in whatever order lets each lane load runs of memory.
"""

from typing import Any

import jax

from pallas_kernels.attention.pages import BLOCK, PAGE, Pages, Run
from pallas_kernels.attention.tiles import GatheredTile, PageTile
from pallas_kernels.target import Target
from pallas_kernels.threads.control import div_mod, warp_in_block
from pallas_kernels.threads.memory import Ref, barrier, load, store
from pallas_kernels.threads.opcodes import WARP

OPERANDS = 4  # of a fragment

Loaded = list[list[Run]]  # what a lane has loaded: four runs for each of its warp's fragments


def tile_words(size: int) -> int:
    """Returns the shared memory that a tile's keys take, and then its values in their place."""
    return PAGE * size // 2


class StagedTile:
    """A thread's access to the fragments. Each BLOCK dimensions have two: a first and a second half."""

    def __init__(self, shared: Ref, kv_cache: list[Pages], target: Target) -> None:
        self._shared = shared
        self._keys, self._values = kv_cache
        self._target = target
        warp, self._lane = warp_in_block()
        g, self._t = div_mod(self._lane, 4)
        # Two warps have the two halves of the same blocks.
        pair, self._half = div_mod(warp, 2)
        self._blocks = self._keys.size // BLOCK // 2
        self._first_block = pair * self._blocks
        self._key_dimension = self._first_block * BLOCK + 16 * self._half + 4 * self._t
        self._value_dimension = self._first_block * BLOCK + 4 * g

    def load_keys(self, tile: PageTile | GatheredTile) -> Loaded:
        return [tile.key_runs(self._key_dimension, block) for block in range(self._blocks)]

    def load_values(self, tile: PageTile | GatheredTile) -> Loaded:
        rows = [tile.locate(8 * self._t + 4 * self._half + i) for i in range(4)]
        blocks = range(self._blocks)
        return [[self._values.run(row, self._value_dimension, 4, block) for row in rows] for block in blocks]

    def put_keys(self, loaded: Loaded) -> None:
        keys = self._keys
        decode = keys.columns if keys.transposed else keys.rows
        self._put([decode(runs, self._key_dimension, keys.operand(self._target)) for runs in loaded])

    def put_values(self, loaded: Loaded) -> None:
        values = self._values
        self._put([values.columns(runs, self._value_dimension, values.operand(self._target)) for runs in loaded])

    def operands(self, fragment: jax.Array, skip: int, first: Any, count: int) -> list[list[jax.Array]]:
        """Reads 1, 2 or 4 operands of fragment number `fragment + skip`, from a multiple of that `count` on."""
        start = (2 * fragment + (first >> 1)) * WARP + self._lane  # a piece holds two operands
        if count == 1:
            return [load(self._shared, 2 * start + (first & 1), 8, 4 * skip * WARP)]
        pieces = [load(self._shared, start, 16, (2 * skip + piece) * WARP) for piece in range(count // 2)]
        return [piece[i : i + 2] for piece in pieces for i in (0, 2)]

    def _put(self, fragments: list[list[jax.Array]]) -> None:
        """Replaces the fragments in shared memory. The whole block must call this."""
        start = 2 * WARP * (2 * self._first_block + self._half) + self._lane
        barrier()
        for block, words in enumerate(fragments):
            for piece in range(2):
                store(self._shared, start, words[4 * piece : 4 * piece + 4], skip=(4 * block + piece) * WARP)
        barrier()
