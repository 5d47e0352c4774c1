"""Reads a transformers checkpoint: its JSON files and its safetensors."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from jinfer.errors import ModelError

T = TypeVar("T")

# Importing ml_dtypes is also what lets safetensors hand bfloat16 to NumPy.
_TYPES = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
# The lists of 64-bit integers by which n-grams are hashed. They become metadata.
HASH_LISTS = ".layer_multipliers", ".ngram_heads_vocab_sizes", ".ngram_heads_offsets"


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Reports a file that is missing, or is not laid out as its kind should be, in one line."""
    try:
        yield
    except FileNotFoundError:
        raise ModelError(f"{path}: the file is missing") from None
    except OSError as error:
        raise ModelError(f"{path}: {error.strerror or error}") from None
    except (SafetensorError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        with path.open("rb") as file:
            if file.read(64).startswith(b"version https://git-lfs"):
                raise ModelError(f"{path}: a Git LFS pointer; fetch the file with `git lfs pull`") from None
        raise ModelError(f"{path}: the file is cut short or damaged ({type(error).__name__}: {error})") from None


@dataclass(frozen=True)
class HFConfig:
    """A JSON object of a checkpoint, such as config.json, with the path that its errors name."""

    path: Path
    values: dict[str, Any]

    @classmethod
    def read(cls, path: Path, *, optional: bool = False) -> "HFConfig":
        with reading(path):
            if optional and not path.exists():
                return cls(path, {})
            return cls(path, {**json.loads(path.read_bytes())})

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """Returns the value of `key`, which must be a `kind`. Null counts as absent, and numbers must be positive."""
        value: Any = default if self.values.get(key) is None else self.values[key]
        if value is None:
            raise self.error(f"{key!r} is missing")
        is_whole_float = kind is float and type(value) is int
        if type(value) is not kind and not is_whole_float:
            raise self.error(f"{key!r} should be of type {kind.__name__}, not {value!r:.60}")
        if kind in (int, float) and not 0 < value < 2**32:
            raise self.error(f"{key!r} should be a positive number below 2^32, not {value!r:.60}")
        return value

    def count(self, key: str, limit: int) -> int:
        """Returns an integer that needs a limit, since it sizes a list in memory."""
        value = self.get(key, int)
        if value > limit:
            raise self.error(f"{key!r} is {value:,}, over the limit of {limit:,}")
        return value

    def error(self, cause: str) -> ModelError:
        return ModelError(f"{self.path}: {cause}")


@dataclass(frozen=True)
class StoredTensor:
    """A tensor in a safetensors file."""

    path: Path
    name: str
    shape: tuple[int, ...]

    def __getitem__(self, rows: slice) -> np.ndarray:
        # The file is mapped anew for each read, so that what has been read does not stay resident.
        with reading(self.path), safe_open(self.path, "np") as file:
            start, stop, _ = rows.indices(self.shape[0])
            return np.asarray(file.get_slice(self.name)[start:stop])


def weight_files(folder: Path, candidates: list[str]) -> list[str]:
    """Returns the safetensors that make up the model. Some repositories hold a second copy under other names."""
    if "model.safetensors" in candidates:
        return ["model.safetensors"]
    index = folder / "model.safetensors.index.json"
    if not index.exists():
        return sorted(candidates)
    with reading(index):
        names = sorted(set(HFConfig.read(index).get("weight_map", dict).values()))
        for name in names:
            if Path(name).name != name or not name.endswith(".safetensors"):
                raise ModelError(f"{index}: {name!r} is not the name of a safetensors file in this folder")
    return names


def read_tensors(folder: Path) -> dict[str, StoredTensor]:
    """Lists the tensors of a checkpoint by name, without reading their values."""
    candidates = [path.name for path in folder.glob("[!.]*.safetensors")]
    paths = [folder / name for name in weight_files(folder, candidates)]
    if not paths:
        raise ModelError(f"{folder}: no safetensors files here")
    tensors: dict[str, StoredTensor] = {}
    for path in paths:
        with reading(path), safe_open(path, "np") as file:
            for name in file.offset_keys():
                view = file.get_slice(name)
                types = ["I64"] if name.endswith(HASH_LISTS) else list(_TYPES)
                if view.get_dtype() not in types:
                    raise ModelError(f"{path}: tensor {name!r} is {view.get_dtype()}, not one of {', '.join(types)}")
                if name in tensors:
                    raise ModelError(f"{path}: tensor {name!r} is also in {tensors[name].path.name}")
                tensors[name] = StoredTensor(path, name, tuple(view.get_shape()))
    return tensors
