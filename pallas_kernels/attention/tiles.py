"""A tile is the PAGE tokens that a kernel takes at a time: a page, or tokens that sparse attention has chosen."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.attention.pages import PAGE, Pages, Run
from pallas_kernels.threads.control import div_mod, shuffle, thread_index
from pallas_kernels.threads.memory import load_int
from pallas_kernels.threads.opcodes import WARP


class PageTile:
    """The tokens of one page. Their keys lie transposed."""

    def __init__(self, keys: Pages, head_page: jax.Array, last: jax.Array, part: jax.Array, count: int) -> None:
        self._keys = keys
        self._head_page = head_page
        self._last = last
        self._part = part
        self._count = count

    def key_runs(self, dimension: jax.Array, skip: int = 0) -> list[Run]:
        """Loads four dimensions of the lane's tokens, from `skip` blocks after a multiple of 4 on."""
        return self._keys.transposed_runs(self._head_page, dimension, self._part, self._count, skip)

    def key_floats(self, dimension: jax.Array) -> list[Any]:
        """Loads the same, as four floats for each token."""
        by_dimension = [self._keys.floats(run, dimension, self._count) for run in self.key_runs(dimension)]
        return list(zip(*by_dimension, strict=True))

    def locate(self, token: jax.Array) -> jax.Array:
        """Returns the row of a token of the tile, for `Pages.run`."""
        return self._head_page * PAGE + jnp.minimum(token, self._last)


class GatheredTile:
    """Tokens from anywhere in a sequence, with the methods of `PageTile`. Each lane knows the row of one token."""

    def __init__(self, keys: Pages, lane_row: jax.Array, part: jax.Array, count: int) -> None:
        self._keys = keys
        self._lane_row = lane_row
        self._rows = [self.locate(part * count + i) for i in range(count)]

    def key_runs(self, dimension: jax.Array, skip: int = 0) -> list[Run]:
        return [self._keys.run(row, dimension, 4, skip) for row in self._rows]

    def key_floats(self, dimension: jax.Array) -> list[Any]:
        return [self._keys.floats(run, dimension, 4) for run in self.key_runs(dimension)]

    def locate(self, token: jax.Array) -> jax.Array:
        return shuffle(self._lane_row, token)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PageTables:
    """Where the tokens lie. With `chosen`, a row sees only the tokens of those groups, and positions count those."""

    pages: Any  # [sequences, pages]
    chosen: Any = None  # [T, groups]
    group_size: int = field(default=0, metadata={"static": True})  # in tokens

    def page(self, sequence: jax.Array, index: jax.Array) -> jax.Array:
        return load_int(self.pages, sequence * self.pages.shape[1] + index)

    def tile(
        self, keys: Pages, query: tuple[Any, ...], index: jax.Array, part: jax.Array, count: int
    ) -> PageTile | GatheredTile:
        """Returns tile number `index` for a `query`, which is a row, its sequence, its last position and a KV head.

        The lane wants the keys of the `count` tokens that are number `part` of the tile. Past the last token a page
        holds anything, and zero times NaN is not zero, so the last token stands in for those.
        """
        row, sequence, last, head = query
        if self.chosen is None:
            return PageTile(keys, self.page(sequence, index) * keys.heads + head, last - index * PAGE, part, count)
        position = jnp.minimum(index * PAGE + div_mod(thread_index(), WARP)[1], last)
        rank, token_in_group = div_mod(position, self.group_size)
        group = load_int(self.chosen, row * self.chosen.shape[1] + rank)
        page, token = div_mod(group * self.group_size + token_in_group, PAGE)
        return GatheredTile(keys, (self.page(sequence, page) * keys.heads + head) * PAGE + token, part, count)
