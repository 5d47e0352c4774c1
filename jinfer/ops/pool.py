"""The paged pool of keys and values."""

import jax
import jax.numpy as jnp
from flax import struct

from jinfer.ops.backend import Backend

PAGE_TOKENS = 32  # kPageTokens in the native kernels
KV_TYPES = {"f32": jnp.float32, "f16": jnp.float16, "bf16": jnp.bfloat16}


class Pool(struct.PyTreeNode):
    """One layer's pages. Keys lie transposed, so that one vector holds one dimension of many tokens."""

    keys: jax.Array  # [pages, KV heads, head size, PAGE_TOKENS]
    values: jax.Array  # [pages, KV heads, PAGE_TOKENS, head size]


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def reserve_pool(pages: int, kv_heads: int, head_size: int, types: tuple[str, str], backend: Backend) -> Pool:
    """A pool that holds anything until it is written. On the CPU, a page takes memory only from its first use."""
    shapes = [
        jax.ShapeDtypeStruct((pages, kv_heads, head_size, PAGE_TOKENS), KV_TYPES[types[0]]),
        jax.ShapeDtypeStruct((pages, kv_heads, PAGE_TOKENS, head_size), KV_TYPES[types[1]]),
    ]
    if backend.native:
        return Pool(*backend.kernel("reserve")([], shapes))
    return Pool(*(jnp.zeros(shape.shape, shape.dtype) for shape in shapes))
