"""Large arrays that live across steps: reserving them, and moving one row of each in or out."""

from collections.abc import Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp

from jinfer.ops.backend import Backend
from jinfer.ops.batch import Array

Tree = TypeVar("Tree")


def reserve(shapes: Tree, backend: Backend) -> Tree:
    """Arrays that hold anything until they are written. On the CPU, memory becomes resident only as it is used."""
    leaves, tree = jax.tree.flatten(shapes)
    if backend.native:
        return jax.tree.unflatten(tree, backend.kernel("reserve")([], leaves))
    return jax.tree.unflatten(tree, [jnp.zeros(leaf.shape, leaf.dtype) for leaf in leaves])


def take_row(arrays: Sequence[jax.Array], index: Array, backend: Backend) -> list[jax.Array]:
    if backend.native:
        rows = [jax.ShapeDtypeStruct(array.shape[1:], array.dtype) for array in arrays]
        return list(backend.kernel("take_row")([index, *arrays], rows, integers=[len(arrays)]))
    return [array[index] for array in arrays]


def put_row(arrays: Sequence[jax.Array], index: Array, rows: Sequence[Array], backend: Backend) -> list[jax.Array]:
    if backend.native:
        return list(backend.kernel("put_row")([*arrays, index, *rows], [], integers=[len(arrays)], updated=len(arrays)))
    return [array.at[index].set(row) for array, row in zip(arrays, rows, strict=True)]
