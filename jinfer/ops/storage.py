"""Arrays on the device whose first axis is a page or a slot."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from jinfer.ops.backend import Backend
from jinfer.ops.buffers import put_row, take_row


class DeviceStorage:
    """Programs that change `arrays` take them by donation, and their results replace them."""

    def __init__(self, arrays: Sequence[jax.Array], backend: Backend) -> None:
        self.arrays = list(arrays)
        self.row_bytes = sum(array.nbytes // len(array) for array in arrays)
        row, index = [jax.ShapeDtypeStruct(array.shape[1:], array.dtype) for array in arrays], np.int32(0)
        if arrays:
            self._take = jax.jit(partial(take_row, backend=backend)).lower(self.arrays, index).compile()
            self._put = (
                jax.jit(partial(put_row, backend=backend), donate_argnums=0).lower(self.arrays, index, row).compile()
            )

    def read(self, place: int) -> Any:
        return self._take(self.arrays, np.int32(place)) if self.arrays else []

    def write(self, place: int, row: Any) -> None:
        if self.arrays:
            self.arrays = self._put(self.arrays, np.int32(place), row)

    def to_host(self, row: Any) -> Any:
        return jax.device_get(row)
