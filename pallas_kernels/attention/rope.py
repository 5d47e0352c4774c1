"""The RMS norm and the RoPE of one head, computed by a warp."""

import operator
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.threads.arithmetic import dot
from pallas_kernels.threads.control import div_mod, warp_reduce
from pallas_kernels.threads.memory import Ref, load_float
from pallas_kernels.threads.opcodes import WARP

Vector = Callable[[jax.Array], jax.Array]  # computes the number at an index when it is asked for


class Rope(NamedTuple):
    pairs: int
    interleaved: bool
    angles: Vector  # the cosines, then the sines


def floats_from(buffer: Ref, start: jax.Array) -> Vector:
    return lambda index: load_float(buffer, start + index)


def normalised(head: Vector, size: int, weight: Ref, epsilon: float, lane: jax.Array) -> Vector:
    if weight is None:
        return head
    values = [head(lane + i) for i in range(0, size, WARP)]
    factor = jax.lax.rsqrt(warp_reduce(operator.add, dot(values, values)) / size + epsilon)
    return lambda dimension: head(dimension) * factor * load_float(weight, dimension)


def rotated(head: Vector, rope: Rope) -> Vector:
    def at(dimension: jax.Array) -> jax.Array:
        clamped = jnp.minimum(dimension, 2 * rope.pairs - 1)  # the later dimensions do not rotate
        if rope.interleaved:
            pair, is_second = div_mod(clamped, 2)
            distance = 1
        else:
            is_second, pair = div_mod(clamped, rope.pairs)
            distance = rope.pairs
        cos = rope.angles(pair)
        sin = rope.angles(pair + rope.pairs)
        value = head(dimension)
        partner = head(clamped + (1 - 2 * is_second) * distance)
        rotates = dimension == clamped
        return jnp.where(rotates, dot([value, partner], [cos, jnp.where(is_second, sin, -sin)]), value)

    return at
