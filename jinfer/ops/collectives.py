"""The collectives of tensor parallelism. XLA carries them out."""

import enum

import jax

AXIS = "devices"


class Collective(enum.Enum):
    """Says how devices that each hold a shard of a matrix arrive at its whole product."""

    SUM = enum.auto()  # each has some columns
    GATHER = enum.auto()  # each has a range of rows


def all_reduce(part: jax.Array) -> jax.Array:
    summed: jax.Array = jax.lax.psum(part, AXIS)
    return summed


def all_gather(part: jax.Array) -> jax.Array:
    """Joins the devices' parts [T, N] into [T, devices * N]."""
    gathered: jax.Array = jax.lax.all_gather(part, AXIS, axis=1, tiled=True)
    return gathered


def locate_shard(rows: int) -> tuple[jax.Array, int]:
    """Returns this device's first row of a table, and the table's length, where each device has so many rows."""
    return jax.lax.axis_index(AXIS) * rows, jax.lax.axis_size(AXIS) * rows
