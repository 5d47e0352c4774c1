"""Who a thread is, where it goes, and what it learns from the others in its warp."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax

from pallas_kernels.threads.instruction import Instruction

THREADS, WARP, WARPS = 128, 32, 4
THREAD, BLOCK = (Instruction(f"mov.u32 $0, %{name}.x;", (np.int32,)) for name in ("tid", "ctaid"))


def thread() -> jax.Array:
    """The thread's index in its block."""
    return THREAD.apply()[0]


def block() -> jax.Array:
    return BLOCK.apply()[0]


def own_warp() -> tuple[jax.Array, jax.Array]:
    """The warp's index in its block, and the thread's lane. The shuffle tells ptxas that all lanes agree."""
    index, lane = split(thread(), WARP)
    return shuffle(index, np.int32(0)), lane


def warp() -> tuple[jax.Array, jax.Array]:
    """The warp's index among all, and the thread's lane."""
    index, lane = own_warp()
    return block() * WARPS + index, lane


def split(index: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    """divmod, without the care for negative numbers."""
    if size & (size - 1):
        return lax.div(index, np.int32(size)), lax.rem(index, np.int32(size))
    return index >> (size.bit_length() - 1), index & (size - 1)


def loop(start: Any, stop: Any, step: Any, body: Callable[[Any, Any], Any], carry: Any) -> Any:
    """`carry = body(i, carry) for i in range(start, stop, step)`, whose bounds may differ between threads."""
    first = np.int32(start) if isinstance(start, int) else start
    return lax.while_loop(lambda s: s[0] < stop, lambda s: (s[0] + step, body(*s)), (first, carry))[1]


def fold_ahead(
    start: Any, stop: Any, step: int, ahead: int, read: Callable[[Any], Any], add: Callable[[Any, Any], Any], carry: Any
) -> Any:
    """`carry = add(carry, read(i)) for i in range(start, stop, step)`, with so many reads under way at once."""

    def body(first: jax.Array, carry: Any) -> Any:
        indices = [first + i * step for i in range(1, ahead)]
        found = [read(first), *(read(lax.min(index, stop - 1)) for index in indices)]
        carry = add(carry, found[0])
        for index, each in zip(indices, found[1:], strict=True):
            carry = jax.tree.map(functools.partial(lax.select, index < stop), add(carry, each), carry)
        return carry

    return loop(start, stop, ahead * step, body, carry)


def rolled(stop: int, natural: jax.Array) -> jax.Array:
    """`stop`, hidden from the compiler by any number from memory that is not negative, so that a loop stays one.

    In long straight code ptxas starts loads so early that registers run out.
    """
    return stop + (natural >> 31)


def when(condition: jax.Array) -> Callable[[Callable[[], None]], None]:
    """Runs the function that it decorates, in the threads where the condition holds."""
    return lambda body: lax.cond(condition, body, lambda: None)


def shuffle(value: jax.Array, lane: Any) -> jax.Array:
    """The value that another lane of the warp has."""

    def meaning(value: np.ndarray, lane: np.ndarray) -> np.ndarray:
        return np.take_along_axis(value.reshape(-1, WARP), lane.reshape(-1, WARP) % WARP, axis=1).ravel()

    ptx = "shfl.sync.idx.b32 $0, $1, $2, 31, 0xffffffff;"
    return Instruction(ptx, (value.dtype.type,), meaning, collective=True).apply(value, lane)[0]


def swap(value: jax.Array, distance: int) -> jax.Array:
    """The value of the lane whose index is this one's, exclusive-or `distance`."""
    ptx = f"shfl.sync.bfly.b32 $0, $1, {distance}, 31, 0xffffffff;"
    instruction = Instruction(ptx, (value.dtype.type,), lambda x: x[np.arange(len(x)) ^ distance], collective=True)
    return instruction.apply(value)[0]


def across(combine: Callable[[Any, Any], Any], value: jax.Array, lanes: int = WARP, stride: int = 1) -> jax.Array:
    """Combines the values of so many lanes, `stride` apart, in a fixed order. All of them get the result."""
    for level in range(lanes.bit_length() - 1):
        value = combine(value, swap(value, stride << level))
    return value
