"""Fills a device's memory with patterns, and reads them back.

Writing and reading are separate programs, and a pattern is only their argument, so XLA cannot know what a read will
give. All blocks are written before any is read, which gets past the caches and shows a write that went astray.
"""

import functools
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jinfer.doctor.verdicts import WrongDataError

BLOCK_BYTES = 64 << 20
_ONES = 0xFFFFFFFF
# Whether each word has a value of its own, and what that is XORed with. Equal words find a bit that is stuck or follows
# its neighbours, and distinct words find two addresses that share a cell.
_PATTERNS = {
    "zeros": (False, 0),
    "ones": (False, _ONES),
    "even bits": (False, 0x55555555),
    "odd bits": (False, 0xAAAAAAAA),
    "addresses": (True, 0),
    "inverted addresses": (True, _ONES),
}


def allocate(device: Any, size: int) -> list[jax.Array]:
    """Allocates blocks of `size` bytes in all, or fewer if the memory runs out."""
    words = min(size, BLOCK_BYTES) // 4
    blocks = []
    try:
        for _ in range(size // (4 * words)):
            blocks.append(jnp.zeros(words, np.uint32, device=device).block_until_ready())
    except Exception as error:
        if not is_out_of_memory(error) or len(blocks) <= 4:
            raise
        del blocks[-4:]  # The programs need room too.
    return blocks


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)


def check(blocks: list[jax.Array], seconds: float) -> int:
    """Runs rounds of all patterns until the time is up, and returns their number."""
    end = time.monotonic() + seconds
    random = np.random.default_rng()
    rounds = 0
    while not rounds or time.monotonic() < end:
        steps, starts = random.integers(1 << 32, size=(2, len(blocks)))
        for name, (is_distinct, mask) in _PATTERNS.items():
            keys = np.full((len(blocks), 3), [0, 0, mask], np.uint32)  # Each block has a step, a start and a mask.
            if is_distinct:
                keys[:, :2] = np.stack([steps | 1, starts], axis=1)
            write(blocks, keys)
            _read(blocks, keys, name)
        rounds += 1
    return rounds


def write(blocks: list[jax.Array], keys: np.ndarray) -> None:
    blocks[:] = jax.block_until_ready(list(map(_fill, blocks, keys)))


def _read(blocks: list[jax.Array], keys: np.ndarray, name: str) -> None:
    counts, firsts, bits = np.array(jax.device_get(list(map(_compare, blocks, keys))), np.int64).T
    if counts.any():
        index = int(np.flatnonzero(counts)[0])
        block = blocks[index]
        offset = 4 * int(firsts[index])
        raise WrongDataError(
            f"{counts.sum():,} of {len(blocks) * block.size:,} words are wrong in the pattern {name!r}, in the bits "
            f"{np.bitwise_or.reduce(bits):#010x}; the first is at byte {index * block.nbytes + offset:,} of the tested "
            f"memory (address {block.unsafe_buffer_pointer() + offset:#x})"
        )


def _pattern(words: int, key: jax.Array) -> jax.Array:
    """Returns the words that a key stands for. With an odd step, no two are equal."""
    step, start, mask = key
    x = jnp.arange(words, dtype=np.uint32) * step + start
    return x ^ (x >> 15) ^ mask


@functools.partial(jax.jit, donate_argnums=0, keep_unused=True)  # Otherwise the block would get a new buffer.
def _fill(block: jax.Array, key: jax.Array) -> jax.Array:
    return _pattern(block.size, key)


@jax.jit
def _compare(block: jax.Array, key: jax.Array) -> tuple[jax.Array, ...]:
    """Returns the count of wrong words, the first of them, and all wrong bits. It reads once, as a fault may pass."""
    wrong = block ^ _pattern(block.size, key)
    indices = jnp.where(wrong != 0, jnp.arange(block.size, dtype=np.uint32), np.uint32(_ONES))
    return jax.lax.reduce(
        ((wrong != 0).astype(np.uint32), indices, wrong),
        (np.uint32(0), np.uint32(_ONES), np.uint32(0)),
        lambda a, b: (a[0] + b[0], jnp.minimum(a[1], b[1]), a[2] | b[2]),
        (0,),
    )
