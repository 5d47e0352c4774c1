"""The paged KV cache."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from jinfer.errors import RequestError

PAGE_TOKENS = 32  # kPageTokens in the CPU kernels
_BLOCK = 32
_MAX_QUANTIZED_HEAD = 1024
_FLOATS = {"f32": jnp.float32, "f16": jnp.float16, "bf16": jnp.bfloat16}


class KVPages(struct.PyTreeNode):
    """Keys or values. In q8_0 and q4_0, 32 numbers of a token share a scale, and q4_0 packs j with j + 16."""

    data: jax.Array
    scales: jax.Array | None
    type: str = struct.field(pytree_node=False)


class IndexerCache(struct.PyTreeNode):
    """What sparse attention's indexer keeps, in F32 beside F32 keys and otherwise in F16.

    A sequence may go on from the middle of any group, after a cache hit or a rejected draft. So each group keeps the
    `parts` that its last token needs: the raw keys of the others, then the cosines and sines of the first.
    """

    keys: jax.Array  # [pages, size, a page's groups]
    parts: jax.Array  # [pages, a page's groups, a group's tokens, size]

    @property
    def size(self) -> int:
        return self.keys.shape[1]

    @property
    def group(self) -> int:
        return self.parts.shape[2]


class KVCache(struct.PyTreeNode):
    """One layer's pages. Keys are transposed, so that one vector holds one dimension of many tokens.

    With an `index`, only a few tokens of a page are read, so the keys have the layout of the values.
    """

    keys: KVPages  # [pages, KV heads, a token's elements, PAGE_TOKENS]
    values: KVPages  # [pages, KV heads, PAGE_TOKENS, a token's elements]
    head_size: int = struct.field(pytree_node=False)
    index: IndexerCache | None = None

    @property
    def kv_heads(self) -> int:
        return self.keys.data.shape[1]


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def kv_cache_shapes(
    pages: int, kv_heads: int, head_size: int, types: tuple[str, str], index: tuple[int, int] | None = None
) -> KVCache:
    """Returns a KV cache with shapes in place of its arrays.

    An `index` is the size of the indexer's keys, and the tokens of a group, which must divide a page.
    """
    for type in types:
        if type not in _FLOATS and (head_size % _BLOCK or head_size > _MAX_QUANTIZED_HEAD):
            raise RequestError(
                f"a {type} KV cache needs heads of a multiple of {_BLOCK}, up to {_MAX_QUANTIZED_HEAD}, not {head_size}"
            )
    like: Any = jax.ShapeDtypeStruct
    head = like((head_size,), jnp.float32)
    key = jax.eval_shape(lambda x: encode(x, types[0]), head)
    value = jax.eval_shape(lambda x: encode(x, types[1]), head)
    values = jax.tree.map(lambda x: like((pages, kv_heads, PAGE_TOKENS, *x.shape), x.dtype), value)
    if index is None:
        keys = jax.tree.map(lambda x: like((pages, kv_heads, *x.shape, PAGE_TOKENS), x.dtype), key)
        return KVCache(keys, values, head_size)
    keys = jax.tree.map(lambda x: like((pages, kv_heads, PAGE_TOKENS, *x.shape), x.dtype), key)
    size, group = index
    groups = PAGE_TOKENS // group
    dtype = jnp.float32 if types[0] == "f32" else jnp.float16
    indexer = IndexerCache(like((pages, size, groups), dtype), like((pages, groups, group, size), dtype))
    return KVCache(keys, values, head_size, indexer)


def encode(x: jax.Array, type: str) -> KVPages:
    """Converts x [..., head size] to a type of the KV cache."""
    if type in _FLOATS:
        return KVPages(x.astype(_FLOATS[type]), None, type)
    blocks = x.reshape(*x.shape[:-1], -1, _BLOCK)
    extreme = jnp.take_along_axis(blocks, jnp.abs(blocks).argmax(axis=-1, keepdims=True), axis=-1)
    scales = jnp.abs(extreme) / 127 if type == "q8_0" else extreme / -8
    codes = jnp.round(blocks * jnp.where(jnp.abs(scales) > 1e-30, 1 / scales, 0)).astype(jnp.int8)
    if type == "q4_0":
        low, high = jnp.split((jnp.minimum(codes, 7) + 8).astype(jnp.uint8), 2, axis=-1)
        codes = low | high << 4
    return KVPages(codes.reshape(*x.shape[:-1], -1), scales[..., 0].astype(jnp.float16), type)


def decode(stored: KVPages) -> jax.Array:
    """Converts stored keys or values to F32."""
    if stored.scales is None:
        return stored.data.astype(jnp.float32)
    codes = stored.data.reshape(*stored.scales.shape, -1)
    if stored.type == "q4_0":
        codes = jnp.concatenate([codes & 15, codes >> 4], axis=-1).astype(jnp.int8) - 8
    return (codes * stored.scales[..., None].astype(jnp.float32)).reshape(*stored.scales.shape[:-1], -1)
