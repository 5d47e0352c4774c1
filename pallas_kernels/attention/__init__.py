"""Paged attention with grouped heads. `store_rows` comes first, then `attend_few` or `attend_tensor` for each row."""

from pallas_kernels.attention.few import attend_few
from pallas_kernels.attention.pages import HEAD_SIZES, Pages
from pallas_kernels.attention.storing import store_rows
from pallas_kernels.attention.tensor import attend_tensor

__all__ = ["HEAD_SIZES", "Pages", "attend_few", "attend_tensor", "store_rows"]
