"""Writes a GGUF file without holding a whole tensor in memory."""

import math
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import gguf
import numpy as np

from jinfer.hub.files import replacing, require_room
from jinfer.hub.progress import progress
from jinfer.hub.weights import Weight

Contents = tuple[Weight, gguf.GGMLQuantizationType, Iterator[np.ndarray]]


def write_gguf(writer: gguf.GGUFWriter, out: Path, tensors: list[Contents], activity: str) -> None:
    """Writes the metadata in `writer`, and then the tensors. Each comes with its type and its data, in chunks."""
    with replacing(out) as temporary:
        size = write_header(writer, temporary, [(weight, type) for weight, type, _ in tensors])
        require_room(out, size)
        # The writer takes only whole tensors, so the data is appended here.
        with temporary.open("ab") as file, progress(f"{activity} {out.name}", size) as advance:
            for _, _, chunks in tensors:
                writer.write_padding(file, file.tell())
                for data in chunks:
                    advance(file.write(data.data))
            writer.write_padding(file, file.tell())


def write_header(writer: gguf.GGUFWriter, out: Path, tensors: list[tuple[Weight, gguf.GGMLQuantizationType]]) -> int:
    """Writes the header alone, and returns the size of the tensors that must follow it."""
    size = 0
    for weight, type in tensors:
        nbytes = math.prod(gguf.quant_shape_to_byte_shape(weight.shape, type))
        writer.add_tensor_info(weight.name, weight.shape, np.dtype("f4"), nbytes, type)
        size += nbytes
    with closing(writer):
        writer.write_header_to_file(out)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    return size
