"""The blocks that architectures share: their weights, how those are named in a file, and what they compute."""

import jax
from flax import struct

from jinfer.models.source import Source
from jinfer.ops.attention import attend
from jinfer.ops.batch import Batch, Rows
from jinfer.ops.linear import add_projection, project, project_gated
from jinfer.ops.matrix import NO_NORM, Dense, Norm
from jinfer.ops.pool import Pool
from jinfer.ops.rope import Rotation


class Attention(struct.PyTreeNode):
    norm: Norm
    query: Dense
    key: Dense
    value: Dense
    output: Dense
    query_norm: Norm
    key_norm: Norm


def load_attention(source: Source, prefix: str, head_norms: bool = False) -> Attention:
    c = source.config
    return Attention(
        norm=source.norm(f"{prefix}.attn_norm", c.width),
        query=source.dense(f"{prefix}.attn_q", c.heads * c.head_size, c.width),
        key=source.dense(f"{prefix}.attn_k", c.kv_heads * c.head_size, c.width),
        value=source.dense(f"{prefix}.attn_v", c.kv_heads * c.head_size, c.width),
        output=source.dense(f"{prefix}.attn_output", c.width, c.heads * c.head_size),
        query_norm=source.norm(f"{prefix}.attn_q_norm", c.head_size) if head_norms else NO_NORM,
        key_norm=source.norm(f"{prefix}.attn_k_norm", c.head_size) if head_norms else NO_NORM,
    )


def attention(w: Attention, pool: Pool, batch: Batch, rotation: Rotation, x: jax.Array) -> tuple[jax.Array, Pool]:
    """x [T, D] -> x + output(softmax(q k' / sqrt(d)) v)"""
    q, k, v = project(x, w.norm, [w.query, w.key, w.value], batch.rows)
    mixed, pool = attend(q, k, v, w.query_norm, w.key_norm, rotation, pool, batch)
    return add_projection(x, mixed, w.output, batch.rows), pool


class FeedForward(struct.PyTreeNode):
    norm: Norm
    gate: Dense
    up: Dense
    down: Dense


def load_feed_forward(source: Source, prefix: str) -> FeedForward:
    c = source.config
    return FeedForward(
        norm=source.norm(f"{prefix}.ffn_norm", c.width),
        gate=source.dense(f"{prefix}.ffn_gate", c.ffn_width, c.width),
        up=source.dense(f"{prefix}.ffn_up", c.ffn_width, c.width),
        down=source.dense(f"{prefix}.ffn_down", c.width, c.ffn_width),
    )


def feed_forward(w: FeedForward, rows: Rows, x: jax.Array) -> jax.Array:
    """x [T, D] -> x + down(silu(gate(x)) * up(x))"""
    return add_projection(x, project_gated(x, w.norm, w.gate, w.up, rows), w.down, rows)


class Layer(struct.PyTreeNode):
    mixer: Attention
    feed_forward: FeedForward


class Head(struct.PyTreeNode):
    norm: Norm
    output: Dense


def head(w: Head, rows: Rows, x: jax.Array) -> jax.Array:
    """x [T, D] -> logits [T, V]"""
    return project(x, w.norm, [w.output], rows)[0]
