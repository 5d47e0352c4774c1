"""What the instructions compute, in NumPy. An operand or a result is an array with one element for each thread."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from pallas_kernels.threads.opcodes import WARP, Opcode

_MMA_TYPES = {"f16": np.float16, "bf16": jnp.bfloat16, "s8": np.int8}


def distribute_matrices(words: np.ndarray) -> np.ndarray:
    """Shares out the words [4, threads] that LOAD_MATRICES has read among the lanes of each warp."""
    by_warp = words.reshape(4, -1, 4, 8)  # word, warp, matrix, row
    return by_warp.transpose(2, 1, 3, 0).reshape(4, -1)


def _unpack(words: np.ndarray, dtype: Any, wide: type = np.float64) -> np.ndarray:
    """Splits each thread's word into the numbers that it holds."""
    return np.ascontiguousarray(words).view(dtype).reshape(len(words), -1).astype(wide)


def _pack(numbers: np.ndarray, dtype: Any) -> np.ndarray:
    return np.ascontiguousarray(numbers.astype(dtype)).view(np.int32).ravel()


def _dot_bytes(unsigned: np.ndarray, signed: np.ndarray, start: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", _unpack(unsigned, np.uint8, np.int32), _unpack(signed, np.int8, np.int32)) + start


def _permute_bytes(low: np.ndarray, high: np.ndarray, selector: np.ndarray) -> np.ndarray:
    """A nibble with its top bit set asks for the byte's sign in all eight bits."""
    nibbles = selector[:, None] >> np.arange(0, 16, 4)
    eight_bytes = np.stack([low, high], axis=1).view(np.int8)
    picked = np.take_along_axis(eight_bytes, nibbles & 7, axis=1)
    return _pack(np.where(nibbles & 8, picked >> 7, picked), np.int8)


def _shuffle(value: np.ndarray, lane: np.ndarray) -> np.ndarray:
    return np.take_along_axis(value.reshape(-1, WARP), lane.reshape(-1, WARP) % WARP, axis=1).ravel()


def _mma(row_tiles: int, runs: int, type: str, *registers: np.ndarray) -> list[np.ndarray]:
    dtype = _MMA_TYPES[type]
    terms = 16 // np.dtype(dtype).itemsize  # of a run
    a_count = row_tiles * runs
    tiles = [_unpack(register, dtype).reshape(-1, 8, terms) for register in registers[: a_count + runs]]
    a = np.block([tiles[row_tile:a_count:row_tiles] for row_tile in range(row_tiles)])
    b = np.block(tiles[a_count:]).mT
    product = a @ b
    results = []
    for index, c in enumerate(registers[a_count + runs :]):
        row_tile, column = divmod(index, 2)
        results.append(c + product[:, 8 * row_tile : 8 * row_tile + 8, column::2].ravel())
    return results


# Each takes the instruction's constants, and then its operands. The interpreter itself runs the other instructions.
SEMANTICS: dict[Opcode, Callable[..., Any]] = {
    Opcode.FMA: lambda a, b, c: a.astype(np.float64) * b + c,
    Opcode.EXP2: np.exp2,
    Opcode.RECIPROCAL: np.reciprocal,
    Opcode.MAXIMUM: np.fmax,
    Opcode.POPCOUNT: lambda x: np.bitwise_count(x.view(np.uint32)),
    Opcode.ROUND_TO_INT: lambda x: np.rint(np.nan_to_num(x)),
    Opcode.DOT_BYTES: _dot_bytes,
    Opcode.PERMUTE_BYTES: _permute_bytes,
    Opcode.TO_F16: lambda x: x.astype(np.float16).view(np.uint16),
    Opcode.FROM_F16: lambda half, x: _unpack(x, np.float16)[:, half],
    Opcode.PACK_F16: lambda a, b: _pack(np.stack([a, b], axis=1), np.float16),
    Opcode.PACK_BF16: lambda a, b: _pack(np.stack([a, b], axis=1), jnp.bfloat16),
    Opcode.SHUFFLE: _shuffle,
    Opcode.SHUFFLE_XOR: lambda distance, x: x[np.arange(len(x)) ^ distance],
    Opcode.MMA: _mma,
}
