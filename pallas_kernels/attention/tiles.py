"""A tile is the PAGE tokens that a warp takes at a time: a page of a sequence, or a stretch of a row's own list."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.attention.pages import PAGE, Pages, Run
from pallas_kernels.threads.control import WARP, shuffle, split, thread
from pallas_kernels.threads.memory import load


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Tables:
    """Where the tokens lie. With `lists`, a row has only the tokens of its own groups, and positions count those."""

    pages: Any  # [sequences, pages]
    lists: Any = None  # [T, groups]
    group: int = field(default=0, metadata={"static": True})  # tokens

    def page(self, sequence: jax.Array, index: jax.Array) -> jax.Array:
        return load(self.pages, sequence * self.pages.shape[1] + index)[0]

    def tile(
        self, keys: Pages, place: tuple[Any, ...], index: jax.Array, part: jax.Array, count: int
    ) -> "Sheet | Stretch":
        """`place` is a row, its sequence, its last position and a KV head. The lane wants the keys of the `count`
        tokens that are number `part` of the tile.

        Past the last token a page holds anything, and zero times NaN is not zero, so that token stands in for those.
        """
        (row, sequence, last, head), heads = place, keys.heads
        if self.lists is None:
            return Sheet(keys, self.page(sequence, index) * heads + head, last - index * PAGE, part, count)
        rank, within = split(jnp.minimum(index * PAGE + split(thread(), WARP)[1], last), self.group)
        page, token = split(load(self.lists, row * self.lists.shape[1] + rank)[0] * self.group + within, PAGE)
        return Stretch(keys, (self.page(sequence, page) * heads + head) * PAGE + token, part, count)


class Sheet:
    """Its keys lie transposed."""

    def __init__(self, keys: Pages, sheet: jax.Array, last: jax.Array, part: jax.Array, count: int) -> None:
        self._keys, self._sheet, self._last, self._tokens = keys, sheet, last, (part, count)

    def key_floats(self, dimension: jax.Array) -> list[Any]:
        """For each of the lane's tokens, four dimensions from a multiple of 4 on."""
        return list(zip(*map(self._keys.floats, self._keys.keys(self._sheet, dimension, *self._tokens)), strict=True))

    def key_operands(self, dimension: jax.Array, operand: str) -> list[Any]:
        """The same, as two pairs for the tensor cores."""
        runs = self._keys.keys(self._sheet, dimension, *self._tokens)
        return list(zip(self._keys.pairs(runs[:2], operand), self._keys.pairs(runs[2:], operand), strict=True))

    def locate(self, token: jax.Array) -> jax.Array:
        """A token of the tile, for `Pages.run`."""
        return self._sheet * PAGE + jnp.minimum(token, self._last)


class Stretch:
    """Each lane knows where one of its tokens lies."""

    def __init__(self, keys: Pages, own: jax.Array, part: jax.Array, count: int) -> None:
        self._keys, self._own = keys, own
        self._tokens = [self.locate(part * count + i) for i in range(count)]

    def key_floats(self, dimension: jax.Array) -> list[Any]:
        return list(map(self._keys.floats, self._runs(dimension)))

    def key_operands(self, dimension: jax.Array, operand: str) -> list[Any]:
        return [self._keys.neighbours(run, operand) for run in self._runs(dimension)]

    def locate(self, token: jax.Array) -> jax.Array:
        return shuffle(self._own, token)

    def _runs(self, dimension: jax.Array) -> list[Run]:
        return [self._keys.run(token, dimension, 4) for token in self._tokens]
