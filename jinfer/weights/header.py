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

_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_LEAST_FLOAT, _MOST_FLOAT = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)
_STRING, _ARRAY = 8, 9
_PART = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-\d{5}\.gguf")


@dataclass(frozen=True)
class Tensor:
    """Where a tensor lies. `shape` is row-major, the reverse of the header's order."""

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
        """Gives the header with these values in place of the file's. One that could have no effect is refused."""
        architecture = overrides.get("general.architecture", self.metadata.get("general.architecture"))
        for key in overrides:
            if key.partition(".")[0] not in (architecture, "general", "tokenizer"):
                raise self.error(f"--override-kv names {key!r:.80}, but its architecture is {architecture!r:.80}")
        own = {key: self.metadata[key] for key in overrides if key in self.metadata}
        return replace(self, metadata={**self.metadata, **overrides}, overridden=own)

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """The value of `key`, which must be a `kind`. Without a default, the key must be there."""
        value = self.metadata.get(key, default)
        if value is None:
            raise self.error(f"the header lacks {key!r}")
        if kind is float and isinstance(value, int):
            value = float(value)
        if not isinstance(value, kind):
            raise self.error(f"{key!r} should be of type {kind.__name__}, not {type(value).__name__}")
        if isinstance(value, float) and value and not _LEAST_FLOAT <= abs(value) <= _MOST_FLOAT:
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
    if (promised := first.get("split.tensors.count", int, len(tensors))) != len(tensors):
        raise first.error(f"its parts hold {len(tensors)} tensors, not {promised}")
    return Header(first.path, first.metadata, tensors)


def _read_part(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            if (start := file.read(256))[:4] != b"GGUF":
                raise ModelError(f"{path}: not a GGUF file{_what_else(start)}")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _Parser(path, data).header()
    except OSError as error:
        raise ModelError(f"{path}: {error.strerror}") from None


def _what_else(start: bytes) -> str:
    if not start:
        return ": it is empty"
    if start.startswith(b"version https://git-lfs"):
        return " but a Git LFS pointer; fetch the model with `git lfs pull`"
    if re.search(rb"(?i)<!doctype html|<html", start):
        return " but an HTML page; download the file itself, not the page that shows it"
    return f": it starts with {start[:4]!r}"


class _Parser:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self.path, self.data, self.position = path, data, 4

    def header(self) -> Header:
        if (version := self.scalar("I")) not in (2, 3):
            raise self.error(f"GGUF version {version} is not supported, only little-endian versions 2 and 3")
        tensor_count = self.count("tensors", 24, MAX_ENTRIES)
        key_count = self.count("metadata keys", 13, MAX_ENTRIES)
        metadata: dict[str, Any] = {}
        for _ in range(key_count):
            if (key := self.name()) in metadata:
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
        self.check([tensor for tensor in tensors.values() if tensor.type_id in BY_ID])
        self.check_apart(list(tensors.values()))
        return Header(self.path, metadata, tensors)

    def check(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            if tensor.shape[-1] % tensor.format.block_size:
                raise self.error(f"the rows of tensor {tensor.name!r} are not whole {tensor.format.name} blocks")
            if tensor.offset + tensor.nbytes > len(self.data):
                needed = max(t.offset + t.nbytes for t in tensors)
                raise self.error(
                    f"the file is cut short at tensor {tensor.name!r}: it has {len(self.data):,} of {needed:,} bytes"
                )

    def check_apart(self, tensors: list[Tensor]) -> None:
        """Refuses tensors that share bytes. One of an unknown type has at least one."""
        filled = sorted((tensor for tensor in tensors if all(tensor.shape)), key=lambda tensor: tensor.offset)
        for tensor, following in itertools.pairwise(filled):
            size = tensor.nbytes if tensor.type_id in BY_ID else 1
            if tensor.offset + size > following.offset:
                raise self.error(f"the file is damaged: tensor {tensor.name!r} overlaps tensor {following.name!r}")

    def tensor_entry(self) -> tuple[str, tuple[int, ...], int, int]:
        name, rank = self.name(), self.scalar("I")
        if rank > MAX_DIMENSIONS:
            raise self.error(f"tensor {name!r} claims {rank} dimensions")
        shape = tuple(self.scalar("Q") for _ in range(rank))[::-1] or (1,)
        return name, shape, self.scalar("I"), self.scalar("Q")

    def value(self, kind: int) -> Any:
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY:
            return self.scalar(self.code(kind))
        if (kind := self.scalar("I")) == _STRING:
            return self.strings(self.count("strings", 8, MAX_STRINGS))
        dtype = np.dtype("<" + self.code(kind))
        return np.frombuffer(self.take(self.count("numbers", dtype.itemsize) * dtype.itemsize), dtype)

    def code(self, kind: int) -> str:
        if kind not in _SCALARS:
            raise self.error(f"the header has a value of the unsupported type {kind} at byte {self.position - 4:,}")
        return _SCALARS[kind]

    def name(self) -> str:
        # Error messages quote names, and a damaged length can make a name of half the file.
        start = self.position
        if len(name := self.string()) > MAX_NAME:
            raise self.error(f"the header is damaged: the name at byte {start:,} has {len(name):,} characters")
        return name

    def string(self) -> str:
        return self.strings(1)[0]

    def strings(self, count: int) -> list[str]:
        # A vocabulary and its merges are half a million strings, so this loop calls no method of ours.
        data, end, size, length_at = self.data, self.position, len(self.data), struct.Struct("<Q").unpack_from
        result = []
        for _ in range(count):
            start = end + 8
            if start > size or (end := start + length_at(data, end)[0]) > size:
                raise self.cut()
            result.append(data[start:end].decode("utf-8", "replace"))
        self.position = end
        return result

    def count(self, what: str, least_bytes_each: int, limit: float = math.inf) -> int:
        count: int = self.scalar("Q")
        if count * least_bytes_each > len(self.data) - self.position:
            raise self.error(
                f"the file is cut short or damaged: its header counts {count:,} {what}, more than it holds"
            )
        if count > limit:
            raise self.error(f"the header counts {count:,} {what}, over the limit of {limit:,}")
        return count

    def scalar(self, code: str) -> Any:
        return struct.unpack("<" + code, self.take(struct.calcsize("<" + code)))[0]

    def take(self, size: int) -> bytes:
        start, self.position = self.position, self.position + size
        if self.position > len(self.data):
            raise self.cut()
        return self.data[start : self.position]

    def cut(self) -> ModelError:
        return self.error(f"the file is cut short or damaged: it ends inside its header, at byte {len(self.data):,}")

    def error(self, cause: str) -> ModelError:
        return ModelError(f"{self.path}: {cause}")
