"""The one order in which attention sums over a context, whatever the batch.

Pages are dealt out to a fixed number of parts in turn, a stripe of a few pages at a time. Each part has an online
softmax of its own. Consecutive parts are combined into a section, and the sections into the result, both from the
first to the last. A page or a part that a row does not see changes no bit of it.

A kernel leaves its results in slots, which `merge` combines. In decoding a slot holds a part, so that one row can fill
the GPU. In a prefill it holds a section, which takes less memory.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.target import Target, ceil_div
from pallas_kernels.threads.arithmetic import exp2, fma, maximum
from pallas_kernels.threads.control import div_mod
from pallas_kernels.threads.memory import Ref, load_floats, store

# The score of what a row may not see. An infinity would give NaN in a difference.
MASKED = np.float32(-1e30)
TEAM_HEADS = 8  # a KV head with more query heads gets fewer parts, which bounds the slots' memory
_LOADS_AT_ONCE = 8


class Split(NamedTuple):
    """How contexts are cut. A row's bits depend on the first three fields, and not on the others."""

    stripe: int  # in pages
    parts: int
    section_parts: int
    slot_parts: int  # 1, or a whole section
    most_pages: int  # that any row sees

    @classmethod
    def of(cls, heads: int, kv_heads: int, stripe: int, most_pages: int, prefill: bool, target: Target) -> "Split":
        """Shares the target's parts among the KV heads, in whole sections."""
        teams = max(kv_heads, ceil_div(heads, TEAM_HEADS))
        parts = max(1, target.attention_parts // teams)
        section_parts = min(parts, target.attention_section)
        parts -= parts % section_parts
        return cls(stripe, parts, section_parts, section_parts if prefill else 1, most_pages)

    @classmethod
    def whole(cls, most_pages: int) -> "Split":
        """Returns the split that leaves a context in one part."""
        return cls(stripe=1, parts=1, section_parts=1, slot_parts=1, most_pages=most_pages)

    @property
    def slots(self) -> int:
        parts = min(self.parts, ceil_div(self.most_pages, self.stripe))
        return ceil_div(parts, self.slot_parts)

    def parts_in_use(self, pages: jax.Array) -> jax.Array:
        stripes, _ = div_mod(pages + self.stripe - 1, self.stripe)
        return jnp.minimum(stripes, self.parts)

    def slots_in_use(self, pages: jax.Array) -> jax.Array:
        return div_mod(self.parts_in_use(pages) + self.slot_parts - 1, self.slot_parts)[0]

    def next_page(self, page: jax.Array) -> jax.Array:
        """Returns the page that follows this one in its part."""
        _, in_stripe = div_mod(page + 1, self.stripe)
        return page + 1 + jnp.where(in_stripe == 0, (self.parts - 1) * self.stripe, 0)


class Statistics(NamedTuple):
    """What a softmax keeps beside its sums of weighted values."""

    max_score: Any
    denominator: Any  # the sum of the weights


# A softmax of no token. Its maximum lies far above MASKED, so that a masked score has a weight of exactly 0 even here.
EMPTY = Statistics(MASKED / 2, np.float32(0))


def combine(total: Statistics, part: Statistics) -> tuple[Statistics, Callable[[Any, Any], jax.Array]]:
    """Returns the statistics of two softmaxes together, and the function that adds a sum of each."""
    max_score = maximum(total.max_score, part.max_score)
    total_weight = exp2(total.max_score - max_score)
    part_weight = exp2(part.max_score - max_score)

    def add(of_total: Any, of_part: Any) -> jax.Array:
        return fma(of_total, total_weight, of_part * part_weight)

    return Statistics(max_score, add(total.denominator, part.denominator)), add


class Partials(NamedTuple):
    """Each slot's softmax, before the division."""

    statistics: Any  # [rows, heads, slots, 2]
    sums: Any  # [rows, heads, slots, size]

    @classmethod
    def shapes(cls, rows: int, heads: int, slots: int, size: int) -> "Partials":
        return cls(*(jax.ShapeDtypeStruct((rows, heads, slots, width), jnp.float32) for width in (2, size)))


def add_to_slot(
    sums: Ref, start: jax.Array, pieces: dict[int, list[Any]], add: Callable[..., Any], part: jax.Array, split: Split
) -> None:
    """Stores a part's sums if it is the first of its slot, and otherwise adds them to those that the thread stored.

    `pieces` are equally long runs of sums, by their distance from piece number `start`.
    """

    def store_sums() -> None:
        for skip, values in pieces.items():
            store(sums, start, values, skip=skip)

    def add_sums() -> None:
        for first in range(0, len(pieces), _LOADS_AT_ONCE):
            skips = list(pieces)[first : first + _LOADS_AT_ONCE]
            stored = [load_floats(sums, start, len(pieces[skip]), skip) for skip in skips]
            for skip, before in zip(skips, stored, strict=True):
                store(sums, start, list(map(add, before, pieces[skip])), skip=skip)

    if split.slot_parts == 1:
        store_sums()
    else:
        _, part_in_slot = div_mod(part, split.slot_parts)
        jax.lax.cond(part_in_slot == 0, store_sums, add_sums)
