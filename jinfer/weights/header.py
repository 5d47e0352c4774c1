"""Reads and checks the header of a GGUF model, whole or split into parts."""

import itertools
import math
import mmap
import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from jinfer.errors import ModelError
from jinfer.weights.formats import BY_ID, Format

T = TypeVar("T")

MAX_ENTRIES = 1 << 20  # metadata keys, or tensors, in one file
MAX_STRINGS = 1 << 23  # strings in one array, such as the vocabulary
MAX_NAME = 512  # characters in a key or in a tensor's name
MAX_DIMENSIONS = 4

# The ids of GGUF's value types, with each scalar's `struct` code.
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING = 8
_ARRAY = 9
_MIN_FLOAT = float(np.finfo(np.float32).tiny)
_MAX_FLOAT = float(np.finfo(np.float32).max)
_PART = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-\d{5}\.gguf")


@dataclass(frozen=True)
class Tensor:
    """Describes a tensor in a file. `shape` is row-major, the reverse of the header's order."""

    name: str
    shape: tuple[int, ...]
    type_id: int
    path: Path
    offset: int

    @property
    def format(self) -> Format:
        if self.type_id not in BY_ID:
            raise ModelError(f"{self.path}: tensor {self.name!r} has the unknown type id {self.type_id}")
        return BY_ID[self.type_id]

    @property
    def nbytes(self) -> int:
        return self.format.size(math.prod(self.shape))


@dataclass(frozen=True, repr=False)
class Header:
    """A model's metadata and tensor list. Arrays of strings are lists, and arrays of numbers are NumPy arrays."""

    path: Path
    metadata: Mapping[str, Any]
    tensors: Mapping[str, Tensor]
    overridden: Mapping[str, Any] = field(default_factory=dict)  # the file's own values, where `metadata` has others

    def with_overrides(self, overrides: Mapping[str, Any]) -> "Header":
        """Returns the header with these values in place of the file's. One that could have no effect is refused."""
        architecture = overrides.get("general.architecture", self.metadata.get("general.architecture"))
        for key in overrides:
            if key.partition(".")[0] not in (architecture, "general", "tokenizer"):
                raise self.error(f"--override-kv names {key!r:.80}, but its architecture is {architecture!r:.80}")
        own = {key: self.metadata[key] for key in overrides if key in self.metadata}
        return replace(self, metadata={**self.metadata, **overrides}, overridden=own)

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """Returns the value of `key`, which must be a `kind`. Without a default, the key must be there."""
        value = self.metadata.get(key, default)
        if value is None:
            raise self.error(f"the header lacks {key!r}")
        if kind is float and isinstance(value, int):
            value = float(value)
        if not isinstance(value, kind):
            raise self.error(f"{key!r} should be of type {kind.__name__}, not {type(value).__name__}")
        if isinstance(value, float) and value and not _MIN_FLOAT <= abs(value) <= _MAX_FLOAT:
            raise self.error(f"{key} is {value}, which is outside the range of F32")
        return value

    def error(self, cause: str) -> ModelError:
        return ModelError(f"{self.path}: {cause}")


def read_header(path: str | Path) -> Header:
    """Reads a GGUF file's header. Given the first part of a split model, it gathers the tensors of all parts."""
    first = _read_part(Path(path))
    count = first.get("split.count", int, 1)
    if count <= 1:
        return first
    name = _PART.fullmatch(first.path.name)
    if name is None:
        raise first.error(f"one of {count} parts, whose names must end in -00001-of-{count:05d}.gguf and so on")

    def part_path(index: int) -> Path:
        return first.path.with_name(f"{name['stem']}-{index + 1:05d}-of-{count:05d}.gguf")

    if first.get("split.no", int) != 0:
        raise first.error(f"a later part of a split model; name the first, {part_path(0).name}")
    tensors = dict(first.tensors)
    for index in range(1, count):
        if not part_path(index).exists():
            raise ModelError(f"{part_path(index)}: part {index + 1} of {count} is missing")
        part = _read_part(part_path(index))
        if part.get("split.no", int) != index or part.tensors.keys() & tensors.keys():
            raise part.error(f"not part {index + 1} of {first.path.name}")
        tensors |= part.tensors
    promised = first.get("split.tensors.count", int, len(tensors))
    if promised != len(tensors):
        raise first.error(f"its parts hold {len(tensors)} tensors, not {promised}")
    return Header(first.path, first.metadata, tensors)


def _read_part(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            start = file.read(256)
            if not start.startswith(b"GGUF"):
                raise ModelError(f"{path}: not a GGUF file{_describe_other_file(start)}")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _Parser(path, data).header()
    except OSError as error:
        raise ModelError(f"{path}: {error.strerror}") from None


def _describe_other_file(start: bytes) -> str:
    """Returns the end of the error message for a file that starts with these bytes."""
    if not start:
        return ": it is empty"
    if start.startswith(b"version https://git-lfs"):
        return " but a Git LFS pointer; fetch the model with `git lfs pull`"
    if re.search(rb"(?i)<!doctype html|<html", start):
        return " but an HTML page; download the file itself, not the page that shows it"
    return f": it starts with {start[:4]!r}"


class _Parser:
    """Parses one file's header, checking each count against the size of the file."""

    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self.path = path
        self.data = data
        self.position = 4  # after the magic

    def header(self) -> Header:
        version = self.scalar("I")
        if version not in (2, 3):
            raise self.error(f"GGUF version {version} is not supported, only little-endian versions 2 and 3")
        tensor_count = self.count("tensors", min_bytes_each=24, limit=MAX_ENTRIES)
        key_count = self.count("metadata keys", min_bytes_each=13, limit=MAX_ENTRIES)
        metadata: dict[str, Any] = {}
        for _ in range(key_count):
            key = self.name()
            if key in metadata:
                raise self.error(f"the key {key!r} is listed twice")
            metadata[key] = self.value(self.scalar("I"))
        entries = [self.tensor_entry() for _ in range(tensor_count)]

        alignment = metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() != 1:
            raise self.error("general.alignment is not a power of two")
        start = -(-self.position // alignment) * alignment
        tensors: dict[str, Tensor] = {}
        path = self.path.absolute()  # a wake reads the file again, perhaps from another working folder
        for name, shape, type_id, offset in entries:
            if name in tensors:
                raise self.error(f"tensor {name!r} is listed twice")
            if offset % alignment:
                raise self.error(f"tensor {name!r} does not start at a multiple of {alignment} bytes")
            tensors[name] = Tensor(name, shape, type_id, path, start + offset)
        self.check_sizes([tensor for tensor in tensors.values() if tensor.type_id in BY_ID])
        self.check_overlaps(list(tensors.values()))
        return Header(self.path, metadata, tensors)

    def check_sizes(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            if tensor.shape[-1] % tensor.format.block_size:
                raise self.error(f"the rows of tensor {tensor.name!r} are not whole {tensor.format.name} blocks")
            if tensor.offset + tensor.nbytes > len(self.data):
                needed = max(t.offset + t.nbytes for t in tensors)
                raise self.error(
                    f"the file is cut short at tensor {tensor.name!r}: it has {len(self.data):,} of {needed:,} bytes"
                )

    def check_overlaps(self, tensors: list[Tensor]) -> None:
        """Refuses tensors that share bytes. One of an unknown type has at least one."""
        filled = sorted((tensor for tensor in tensors if all(tensor.shape)), key=lambda tensor: tensor.offset)
        for tensor, following in itertools.pairwise(filled):
            size = tensor.nbytes if tensor.type_id in BY_ID else 1
            if tensor.offset + size > following.offset:
                raise self.error(f"the file is damaged: tensor {tensor.name!r} overlaps tensor {following.name!r}")

    def tensor_entry(self) -> tuple[str, tuple[int, ...], int, int]:
        """Reads a tensor's name, shape, type id and offset."""
        name = self.name()
        rank = self.scalar("I")
        if rank > MAX_DIMENSIONS:
            raise self.error(f"tensor {name!r} claims {rank} dimensions")
        dimensions = [self.scalar("Q") for _ in range(rank)]
        shape = tuple(reversed(dimensions)) if dimensions else (1,)
        type_id = self.scalar("I")
        offset = self.scalar("Q")
        return name, shape, type_id, offset

    def value(self, kind: int) -> Any:
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY:
            return self.scalar(self.code(kind))
        element_kind = self.scalar("I")
        if element_kind == _STRING:
            return self.strings(self.count("strings", min_bytes_each=8, limit=MAX_STRINGS))
        dtype = np.dtype("<" + self.code(element_kind))
        count = self.count("numbers", min_bytes_each=dtype.itemsize)
        return np.frombuffer(self.take(count * dtype.itemsize), dtype)

    def code(self, kind: int) -> str:
        if kind not in _SCALARS:
            raise self.error(f"the header has a value of the unsupported type {kind} at byte {self.position - 4:,}")
        return _SCALARS[kind]

    def name(self) -> str:
        # Error messages quote names, and a damaged length can make a name of half the file.
        start = self.position
        name = self.string()
        if len(name) > MAX_NAME:
            raise self.error(f"the header is damaged: the name at byte {start:,} has {len(name):,} characters")
        return name

    def string(self) -> str:
        return self.strings(1)[0]

    def strings(self, count: int) -> list[str]:
        # A vocabulary and its merges are half a million strings, so this loop calls no method of ours.
        data = self.data
        size = len(data)
        length_at = struct.Struct("<Q").unpack_from
        end = self.position
        result = []
        for _ in range(count):
            start = end + 8
            if start > size:
                raise self.truncated()
            end = start + length_at(data, end)[0]
            if end > size:
                raise self.truncated()
            result.append(data[start:end].decode("utf-8", "replace"))
        self.position = end
        return result

    def count(self, what: str, min_bytes_each: int, limit: float = math.inf) -> int:
        count: int = self.scalar("Q")
        if count * min_bytes_each > len(self.data) - self.position:
            raise self.error(
                f"the file is cut short or damaged: its header counts {count:,} {what}, more than it holds"
            )
        if count > limit:
            raise self.error(f"the header counts {count:,} {what}, over the limit of {limit:,}")
        return count

    def scalar(self, code: str) -> Any:
        return struct.unpack("<" + code, self.take(struct.calcsize("<" + code)))[0]

    def take(self, size: int) -> bytes:
        start = self.position
        self.position += size
        if self.position > len(self.data):
            raise self.truncated()
        return self.data[start : self.position]

    def truncated(self) -> ModelError:
        return self.error(f"the file is cut short or damaged: it ends inside its header, at byte {len(self.data):,}")

    def error(self, cause: str) -> ModelError:
        return ModelError(f"{self.path}: {cause}")
