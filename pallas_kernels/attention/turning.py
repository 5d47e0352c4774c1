"""The norm and the RoPE of one head, by a warp."""

import operator
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.threads.arithmetic import dot
from pallas_kernels.threads.control import WARP, across, split
from pallas_kernels.threads.memory import Ref, load_floats

Numbers = Callable[[jax.Array], jax.Array]  # gives the one of this index


class Turns(NamedTuple):
    pairs: int
    interleaved: bool
    angles: Numbers  # the cosines, then the sines


def floats_from(buffer: Ref, start: jax.Array) -> Numbers:
    return lambda index: load_floats(buffer, start + index)[0]


def normalised(head: Numbers, size: int, weight: Ref, epsilon: float, lane: jax.Array) -> Numbers:
    if weight is None:
        return head
    own = [head(lane + i) for i in range(0, size, WARP)]
    factor = jax.lax.rsqrt(across(operator.add, dot(own, own)) / size + epsilon)
    return lambda dimension: head(dimension) * factor * load_floats(weight, dimension)[0]


def rotated(head: Numbers, turns: Turns) -> Numbers:
    pairs, interleaved, angles = turns

    def at(dimension: jax.Array) -> jax.Array:
        turning = jnp.minimum(dimension, 2 * pairs - 1)
        second, pair = split(turning, 2)[::-1] if interleaved else split(turning, pairs)
        cos, sin, value = angles(pair), angles(pair + pairs), head(dimension)
        other = head(turning + (1 - 2 * second) * (1 if interleaved else pairs))
        return jnp.where(dimension == turning, dot([value, other], [cos, jnp.where(second, sin, -sin)]), value)

    return at
