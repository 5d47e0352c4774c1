"""The blocks that architectures share: their weights, what they compute, and how a file names them."""

import jax
from flax import struct

from jinfer.models.loader import WeightLoader
from jinfer.ops.attention import CAUSAL, AttentionMask, attend, store_kv
from jinfer.ops.batch import Batch, BatchRows
from jinfer.ops.kv_cache import KVCache
from jinfer.ops.linear import add_projection, project, project_gated
from jinfer.ops.matrix import NO_NORM, Linear, RMSNorm
from jinfer.ops.rope import Rotation


def load_input_norm(source: WeightLoader, prefix: str, name: str | None) -> RMSNorm:
    """A block that reads parallel streams has none."""
    return source.norm(f"{prefix}.{name}", source.config.width) if name else NO_NORM


class Attention(struct.PyTreeNode):
    norm: RMSNorm
    qkv: list[Linear]
    head_norms: tuple[RMSNorm, RMSNorm]  # of queries and of keys
    output: Linear
    gated: bool = struct.field(pytree_node=False)
    mask: AttentionMask = struct.field(pytree_node=False, default=CAUSAL)

    def __call__(self, x: jax.Array, pool: KVCache, batch: Batch, rotation: Rotation) -> tuple[jax.Array, KVCache]:
        """x [T, D] -> x + output(softmax(q k' / sqrt(d)) v)"""
        mixed, pool = self.mix(x, pool, batch, rotation)
        return add_projection(x, mixed, self.output, batch.rows), pool

    def mix(self, x: jax.Array, pool: KVCache, batch: Batch, rotation: Rotation) -> tuple[jax.Array, KVCache]:
        q, k, v = project(x, self.norm, self.qkv, batch.rows)
        return attend(q, k, v, self.head_norms, rotation, pool, batch, self.gated, self.mask)

    def remember(self, x: jax.Array, pool: KVCache, batch: Batch, rotation: Rotation) -> KVCache:
        """Only stores the keys and values of x [T, D]."""
        k, v = project(x, self.norm, self.qkv[1:], batch.rows)
        return store_kv(k, v, self.head_norms[1], rotation, pool, batch)


def load_attention(
    source: WeightLoader, prefix: str, head_norms: bool = False, gated: bool = False, norm: str | None = "attn_norm"
) -> Attention:
    c = source.config
    queries, keys = c.heads * c.head_size, c.kv_heads * c.head_size
    q_norm, k_norm = (source.norm(f"{prefix}.attn_{x}_norm", c.head_size) if head_norms else NO_NORM for x in "qk")
    return Attention(
        norm=load_input_norm(source, prefix, norm),
        qkv=source.denses(
            prefix, {"attn_q": queries * (1 + gated), "attn_k": keys, "attn_v": keys}, c.width, "attn_qkv"
        ),
        head_norms=(q_norm, k_norm),
        output=source.dense(f"{prefix}.attn_output", c.width, queries),
        gated=gated,
    )


class MLP(struct.PyTreeNode):
    norm: RMSNorm
    gate: Linear
    up: Linear
    down: Linear

    def __call__(self, x: jax.Array, rows: BatchRows) -> jax.Array:
        """x [T, D] -> x + down(silu(gate(x)) * up(x))"""
        return add_projection(x, project_gated(x, self.norm, self.gate, self.up, rows), self.down, rows)


def load_feed_forward(source: WeightLoader, prefix: str, norm: str | None = "ffn_norm", suffix: str = "") -> MLP:
    c = source.config
    return MLP(
        norm=load_input_norm(source, prefix, norm),
        gate=source.dense(f"{prefix}.ffn_gate{suffix}", c.ffn_width, c.width),
        up=source.dense(f"{prefix}.ffn_up{suffix}", c.ffn_width, c.width),
        down=source.dense(f"{prefix}.ffn_down{suffix}", c.width, c.ffn_width),
    )


class LMHead(struct.PyTreeNode):
    norm: RMSNorm
    output: Linear

    def __call__(self, x: jax.Array, rows: BatchRows) -> jax.Array:
        """x [T, D] -> logits [T, V]"""
        return project(x, self.norm, [self.output], rows)[0]
