"""The gated delta net between its projections: a causal convolution, a recurrence for each head, and a gated norm."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from jinfer.backends.pallas.catalogue import delta
from jinfer.ops.batch import Batch
from jinfer.ops.matrix import RMSNorm, normalise


class DeltaRule(struct.PyTreeNode):
    """The channels are `key_heads` queries, as many keys, then the values, all of one size."""

    convolution: jax.Array  # [taps, channels]
    decay: jax.Array  # [value heads], below 0
    alpha_bias: jax.Array  # [value heads]
    norm: RMSNorm
    key_heads: int = struct.field(pytree_node=False)
    sigmoid_gate: bool = struct.field(pytree_node=False, default=False)  # rather than silu

    def advance(self, saved: list[jax.Array], states: "DeltaNetState", batch: Batch) -> "DeltaNetState":
        mixed, beta, alpha = saved
        return advance(mixed, beta, alpha, self, states, batch)


class DeltaNetState(struct.PyTreeNode):
    """One layer's recurrent state, by slot. A sequence at position 0 starts from zeros, whatever its slot holds."""

    windows: jax.Array  # float32 [slots, taps - 1, channels]: the last inputs
    matrices: jax.Array  # float32 [slots, value heads, size, size]


def delta_net(
    mixed: jax.Array,
    gate: jax.Array,
    beta: jax.Array,
    alpha: jax.Array,
    rule: DeltaRule,
    states: DeltaNetState,
    batch: Batch,
) -> tuple[jax.Array, DeltaNetState]:
    """mixed [T, channels], gate [T, value heads * size], beta and alpha [T, value heads] -> the shape of `gate`.

    A span whose slot is negative is tentative: it reads the state of ~slot, and leaves it as it is. Any span may be
    empty, and rows between spans are skipped. No two spans with rows have one slot.
    """
    return _run(mixed, gate, beta, alpha, rule, states, batch)


def advance(
    mixed: jax.Array, beta: jax.Array, alpha: jax.Array, rule: DeltaRule, states: DeltaNetState, batch: Batch
) -> DeltaNetState:
    """The states that `delta_net` leaves, without the work for its output."""
    return _run(mixed, None, beta, alpha, rule, states, batch)[1]


def _run(
    mixed: jax.Array,
    gate: jax.Array | None,
    beta: jax.Array,
    alpha: jax.Array,
    rule: DeltaRule,
    states: DeltaNetState,
    batch: Batch,
) -> tuple[Any, DeltaNetState]:
    """Without a gate there is no output."""
    (_, heads, size, _), backend = states.matrices.shape, batch.rows.backend
    inputs, stored = [mixed, gate, beta, alpha], [states.windows, states.matrices]
    weights = [rule.convolution, rule.decay, rule.alpha_bias, rule.norm.weight]
    if backend.native:
        windows, matrices, *outs = backend.kernel("delta_net")(
            [*stored, batch.spans, *inputs, *weights],
            [] if gate is None else [jax.ShapeDtypeStruct(gate.shape, jnp.float32)],
            integers=[rule.key_heads, heads, size, len(rule.convolution), rule.sigmoid_gate],
            reals=[rule.norm.epsilon],
            updated=2,
        )
        return next(iter(outs), None), DeltaNetState(windows, matrices)

    if backend.runs(delta(size, len(rule.convolution))):
        from pallas_kernels import delta_net as kernels

        plain = kernels.DeltaWeights(
            rule.convolution,
            rule.decay,
            rule.alpha_bias,
            rule.norm.weight,
            rule.norm.epsilon,
            rule.key_heads,
            rule.sigmoid_gate,
        )
        out, stored = kernels.delta_net(inputs, plain, stored, batch.spans, batch.places(), backend.target)
        return out, DeltaNetState(*stored)

    out, states = _recur(jnp.asarray(mixed), beta, alpha, rule, states, jnp.asarray(batch.spans))
    opening = jax.nn.sigmoid if rule.sigmoid_gate else jax.nn.silu
    return None if gate is None else normalise(out, rule.norm).reshape(gate.shape) * opening(gate), states


def _recur(
    mixed: jax.Array, beta: jax.Array, alpha: jax.Array, rule: DeltaRule, states: DeltaNetState, spans: jax.Array
) -> tuple[jax.Array, DeltaNetState]:
    _, heads, size, _ = states.matrices.shape
    beta, decay = jax.nn.sigmoid(beta), jnp.exp(rule.decay * jax.nn.softplus(alpha + rule.alpha_bias))

    def step(row: jax.Array, carry: Any) -> Any:
        out, state = carry
        window = jnp.concatenate([state.windows, mixed[row][None]])
        c = jax.nn.silu((window * rule.convolution).sum(axis=0)).reshape(-1, size)
        unit = c * jax.lax.rsqrt((c * c).sum(axis=-1, keepdims=True) + rule.norm.epsilon)
        key_head = jnp.arange(heads) % rule.key_heads
        q, k, v = unit[key_head] * size**-0.5, unit[rule.key_heads + key_head], c[2 * rule.key_heads :]
        s = state.matrices * decay[row, :, None, None]
        s += k[:, :, None] * (beta[row, :, None] * (v - (s * k[:, :, None]).sum(axis=1)))[:, None]
        return out.at[row].set((s * q[:, :, None]).sum(axis=1)), DeltaNetState(window[1:], s)

    def run_span(index: jax.Array, carry: Any) -> Any:
        (out, flat), (first, count, start, slot) = carry, spans[with_rows[index]]
        own = jnp.maximum(slot, ~slot)
        state = jax.tree.map(lambda x, like: jnp.where(start > 0, x[own], 0).reshape(like.shape[1:]), flat, states)
        out, state = jax.lax.fori_loop(first, first + count, step, (out, state))
        return out, jax.tree.map(
            lambda x, new: x.at[slot].set(new.ravel(), mode="drop", wrap_negative_indices=False), flat, state
        )

    # With a slot as one row, XLA cannot choose another layout for the loop, for which it would copy every slot.
    flat = jax.tree.map(lambda array: array.reshape(len(array), -1), states)
    (with_rows,), out = jnp.nonzero(spans[:, 1], size=len(spans)), jnp.zeros((len(mixed), heads, size), jnp.float32)
    out, flat = jax.lax.fori_loop(0, (spans[:, 1] > 0).sum(), run_span, (out, flat))
    return out, jax.tree.map(lambda array, like: array.reshape(like.shape), flat, states)
