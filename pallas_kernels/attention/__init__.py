"""Paged attention with grouped heads. `store_kv` comes first, and then one of the `attend_` kernels.

Sparse attention begins with `store_index`, `score_groups` and `top_k`, whose choices go into the `PageTables`.
"""

from pallas_kernels.attention.f32 import attend_f32
from pallas_kernels.attention.indexer import score_groups, store_index
from pallas_kernels.attention.pages import HEAD_SIZES, Pages
from pallas_kernels.attention.parts import Split
from pallas_kernels.attention.selection import top_k
from pallas_kernels.attention.storing import store_kv
from pallas_kernels.attention.tensor_cores import attend_mma
from pallas_kernels.attention.tiles import PageTables

__all__ = [
    "HEAD_SIZES",
    "PageTables",
    "Pages",
    "Split",
    "attend_f32",
    "attend_mma",
    "score_groups",
    "store_index",
    "store_kv",
    "top_k",
]
