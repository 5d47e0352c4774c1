"""Paged attention with grouped heads. `store_rows` comes first, then one of the `attend_` kernels for each row.

Sparse attention begins with `index_rows`, `score_groups` and `choose_best`, whose choices go into the `Tables`.
"""

from pallas_kernels.attention.choosing import choose_best
from pallas_kernels.attention.decode import attend_few
from pallas_kernels.attention.indexing import index_rows, score_groups
from pallas_kernels.attention.pages import HEAD_SIZES, Pages
from pallas_kernels.attention.prefill import attend_split, attend_tensor
from pallas_kernels.attention.storing import store_rows
from pallas_kernels.attention.tiles import Tables

__all__ = [
    "HEAD_SIZES",
    "Pages",
    "Tables",
    "attend_few",
    "attend_split",
    "attend_tensor",
    "choose_best",
    "index_rows",
    "score_groups",
    "store_rows",
]
