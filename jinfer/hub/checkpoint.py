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
    """A JSON object, with the file to blame for it."""

    path: Path
    values: dict[str, Any]

    @classmethod
    def read(cls, path: Path, *, optional: bool = False) -> "HFConfig":
        with reading(path):
            return cls(path, {} if optional and not path.exists() else {**json.loads(path.read_bytes())})

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """The value of `key`, which must be a `kind`. Null counts as absent, and every number must be positive."""
        value: Any = default if self.values.get(key) is None else self.values[key]
        if value is None:
            raise self.error(f"{key!r} is missing")
        if type(value) is not kind and (kind, type(value)) != (float, int):
            raise self.error(f"{key!r} should be of type {kind.__name__}, not {value!r:.60}")
        if kind in (int, float) and not 0 < value < 2**32:
            raise self.error(f"{key!r} should be a positive number below 2^32, not {value!r:.60}")
        return value

    def count(self, key: str, limit: int) -> int:
        """A number that sizes a list in memory."""
        if (value := self.get(key, int)) > limit:
            raise self.error(f"{key!r} is {value:,}, over the limit of {limit:,}")
        return value

    def error(self, cause: str) -> ModelError:
        return ModelError(f"{self.path}: {cause}")


@dataclass(frozen=True)
class Stored:
    """A tensor in a safetensors file."""

    path: Path
    name: str
    shape: tuple[int, ...]

    def __getitem__(self, rows: slice) -> np.ndarray:
        # The file is mapped anew for each read, so that what has been read does not stay resident.
        with reading(self.path), safe_open(self.path, "np") as file:
            return np.asarray(file.get_slice(self.name)[slice(*rows.indices(self.shape[0])[:2])])


def weight_files(folder: Path, candidates: list[str]) -> list[str]:
    """Which of the safetensors make up the model. Some repositories hold a second copy under other names."""
    if "model.safetensors" in candidates:
        return ["model.safetensors"]
    if not (index := folder / "model.safetensors.index.json").exists():
        return sorted(candidates)
    with reading(index):
        names = sorted(set(HFConfig.read(index).get("weight_map", dict).values()))
        for name in names:
            if Path(name).name != name or not name.endswith(".safetensors"):
                raise ModelError(f"{index}: {name!r} is not the name of a safetensors file in this folder")
    return names


def read_tensors(folder: Path) -> dict[str, Stored]:
    paths = [folder / name for name in weight_files(folder, [path.name for path in folder.glob("[!.]*.safetensors")])]
    if not paths:
        raise ModelError(f"{folder}: no safetensors files here")
    tensors: dict[str, Stored] = {}
    for path in paths:
        with reading(path), safe_open(path, "np") as file:
            for name in file.offset_keys():
                view = file.get_slice(name)
                if view.get_dtype() not in (types := ["I64"] if name.endswith(HASH_LISTS) else list(_TYPES)):
                    raise ModelError(f"{path}: tensor {name!r} is {view.get_dtype()}, not one of {', '.join(types)}")
                if name in tensors:
                    raise ModelError(f"{path}: tensor {name!r} is also in {tensors[name].path.name}")
                tensors[name] = Stored(path, name, tuple(view.get_shape()))
    return tensors
