"""The tensor types of GGUF, by id and by name."""

from dataclasses import dataclass

from gguf.constants import GGML_QUANT_SIZES


@dataclass(frozen=True)
class Format:
    """A tensor type: each row is stored as blocks of `block_size` values in `block_bytes` bytes."""

    id: int
    name: str
    block_size: int
    block_bytes: int

    def size(self, values: int) -> int:
        """Returns the bytes that so many values take."""
        return values // self.block_size * self.block_bytes


_NOT_IN_GGUF_PACKAGE = [Format(42, "Q2_0", 64, 18), Format(43, "F8_E4M3", 1, 1)]
_IN_GGUF_PACKAGE = [Format(int(type), type.name, *sizes) for type, sizes in GGML_QUANT_SIZES.items()]

BY_ID = {format.id: format for format in _NOT_IN_GGUF_PACKAGE + _IN_GGUF_PACKAGE}
BY_NAME = {format.name: format for format in BY_ID.values()}
