"""What the devices of a tensor split exchange. XLA does the work."""

import enum

import jax

AXIS = "devices"


class Collective(enum.Enum):
    """How the devices that each hold a part of a matrix arrive at its whole product."""

    SUM = enum.auto()  # each has some columns
    GATHER = enum.auto()  # each has a run of rows


def total(part: jax.Array) -> jax.Array:
    summed: jax.Array = jax.lax.psum(part, AXIS)
    return summed


def gather(part: jax.Array) -> jax.Array:
    """[T, N] -> [T, devices * N]"""
    gathered: jax.Array = jax.lax.all_gather(part, AXIS, axis=1, tiled=True)
    return gathered


def share_of(rows: int) -> tuple[jax.Array, int]:
    """Where each device has so many rows of a table: this one's first, and how many there are in all."""
    return jax.lax.axis_index(AXIS) * rows, jax.lax.axis_size(AXIS) * rows
