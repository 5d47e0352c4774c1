"""The page table, which vLLM calls a block table."""

from array import array
from collections.abc import MutableSequence
from dataclasses import dataclass, field

from jinfer.kv_cache.radix_tree import Page


@dataclass
class PageTable:
    """The pages of a running sequence, in the order of its tokens.

    The first pages are in the radix tree, where other sequences can share them, and `nodes` lists those. The rest are
    private. `page_ids` is an `array`, since NumPy copies it whole at every step.
    """

    page_ids: MutableSequence[int] = field(default_factory=lambda: array("i"))
    nodes: list[Page] = field(default_factory=list)
