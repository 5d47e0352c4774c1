"""A thread's indices, its loops and branches, and its exchanges with the other lanes of its warp."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax

from pallas_kernels.threads.instruction import Instruction
from pallas_kernels.threads.opcodes import WARP, WARPS, Opcode


def thread_index() -> jax.Array:
    """Returns the thread's index in its block."""
    return Instruction(Opcode.THREAD_INDEX, (np.int32,)).apply()[0]


def block_index() -> jax.Array:
    return Instruction(Opcode.BLOCK_INDEX, (np.int32,)).apply()[0]


def warp_in_block() -> tuple[jax.Array, jax.Array]:
    """Returns the warp's index in its block, and the thread's lane. The shuffle tells ptxas that all lanes agree."""
    warp, lane = div_mod(thread_index(), WARP)
    return shuffle(warp, np.int32(0)), lane


def warp_in_grid() -> tuple[jax.Array, jax.Array]:
    """Returns the warp's index among all warps, and the thread's lane."""
    warp, lane = warp_in_block()
    return block_index() * WARPS + warp, lane


def div_mod(index: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    """Computes `divmod` for an index that is not negative."""
    if size.bit_count() > 1:
        return lax.div(index, np.int32(size)), lax.rem(index, np.int32(size))
    return index >> (size.bit_length() - 1), index & (size - 1)


def loop(start: Any, stop: Any, step: Any, body: Callable[[Any, Any], Any], carry: Any = None) -> Any:
    """Runs `carry = body(i, carry) for i in range(start, stop, step)`. The bounds may differ between threads."""

    def advance(state: Any) -> Any:
        index, carry = state
        return index + step, body(index, carry)

    first = np.int32(start) if isinstance(start, int) else start
    return lax.while_loop(lambda state: state[0] < stop, advance, (first, carry))[1]


def prefetching_loop(
    start: Any, stop: Any, step: int, ahead: int, read: Callable[[Any], Any], add: Callable[[Any, Any], Any], carry: Any
) -> Any:
    """Runs `carry = add(carry, read(i)) for i in range(start, stop, step)`, with `ahead` reads under way at once."""

    def body(first: jax.Array, carry: Any) -> Any:
        indices = [first + i * step for i in range(1, ahead)]
        first_value = read(first)
        values = [read(lax.min(index, stop - 1)) for index in indices]
        carry = add(carry, first_value)
        for index, value in zip(indices, values, strict=True):
            select_if_inside = functools.partial(lax.select, index < stop)
            carry = jax.tree.map(select_if_inside, add(carry, value), carry)
        return carry

    return loop(start, stop, ahead * step, body, carry)


def opaque_bound(stop: int, natural: jax.Array) -> jax.Array:
    """Hides a loop's bound from the compiler, so that it cannot unroll the loop.

    In long straight code, ptxas starts loads so early that registers run out. `natural` is any number from memory that
    is not negative.
    """
    return stop + (natural >> 31)


def when(condition: jax.Array) -> Callable[[Callable[[], None]], None]:
    """Runs the function that it decorates, in the threads where the condition holds."""
    return lambda body: lax.cond(condition, body, lambda: None)


def shuffle(value: jax.Array, lane: Any) -> jax.Array:
    """Returns the value that another lane of the warp has."""
    return Instruction(Opcode.SHUFFLE, (value.dtype.type,)).apply(value, lane)[0]


def shuffle_xor(value: jax.Array, distance: int) -> jax.Array:
    """Returns the value of the lane whose index is this one's, exclusive-or `distance`."""
    return Instruction(Opcode.SHUFFLE_XOR, (value.dtype.type,), (distance,)).apply(value)[0]


def warp_reduce(combine: Callable[[Any, Any], Any], value: jax.Array, lanes: int = WARP, stride: int = 1) -> jax.Array:
    """Combines the values of so many lanes, `stride` apart, in a fixed order. All of them get the result."""
    for level in range(lanes.bit_length() - 1):
        value = combine(value, shuffle_xor(value, stride << level))
    return value
