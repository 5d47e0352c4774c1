"""The gated delta net between its projections: a causal convolution, a recurrence for each head, and a gated norm."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from jinfer.ops.batch import Batch
from jinfer.ops.dispatch import op
from jinfer.ops.matrix import Linear, RMSNorm, rms_norm


class DeltaNetState(struct.PyTreeNode):
    """One layer's recurrent state, by slot. A sequence at position 0 starts from zeros, whatever its slot holds."""

    windows: jax.Array  # float32 [slots, taps - 1, channels]: the last inputs
    matrices: jax.Array  # float32 [slots, value heads, size, size]


class DeltaRule(struct.PyTreeNode):
    """A delta net's own weights. The channels are `key_heads` queries, as many keys, then the values, all one size."""

    convolution: jax.Array  # [taps, channels]
    decay: jax.Array  # [value heads], below 0
    alpha_bias: jax.Array  # [value heads]
    norm: RMSNorm
    key_heads: int = struct.field(pytree_node=False)
    sigmoid_gate: bool = struct.field(pytree_node=False, default=False)  # rather than silu

    def advance(self, saved: list[jax.Array], states: DeltaNetState, batch: Batch) -> DeltaNetState:
        """Returns the states that `delta_net` leaves after the `saved` inputs, without computing its output."""
        mixed, beta, alpha = saved
        return delta_net(mixed, None, beta, alpha, self, states, batch)[1]


@op
def delta_net(
    mixed: jax.Array,
    gate: jax.Array | None,
    beta: jax.Array,
    alpha: jax.Array,
    rule: DeltaRule,
    states: DeltaNetState,
    batch: Batch,
    next_layer: Linear | None = None,
) -> tuple[Any, DeltaNetState]:
    """Runs the delta net on mixed [T, channels], and beta and alpha [T, value heads].

    The output has the shape of `gate`, [T, value heads * size], and is None without one. A tentative span leaves its
    state as it is. Any span may be empty, and rows between spans are skipped. No two spans with rows share a slot.
    The module `linear` says what a `next_layer` allows.
    """
    out, states = _recur(jnp.asarray(mixed), beta, alpha, rule, states, batch)
    if gate is None:
        return None, states
    activation = jax.nn.sigmoid if rule.sigmoid_gate else jax.nn.silu
    return rms_norm(out, rule.norm).reshape(gate.shape) * activation(gate), states


def _recur(
    mixed: jax.Array, beta: jax.Array, alpha: jax.Array, rule: DeltaRule, states: DeltaNetState, batch: Batch
) -> tuple[jax.Array, DeltaNetState]:
    slots, heads, size, _ = states.matrices.shape
    beta = jax.nn.sigmoid(beta)
    decay = jnp.exp(rule.decay * jax.nn.softplus(alpha + rule.alpha_bias))
    (used_spans,) = jnp.nonzero(batch.row_counts, size=len(batch.spans))

    def step(row: jax.Array, carry: Any) -> Any:
        out, state = carry
        window = jnp.concatenate([state.windows, mixed[row][None]])
        convolved = jax.nn.silu((window * rule.convolution).sum(axis=0)).reshape(-1, size)
        unit = convolved * jax.lax.rsqrt((convolved * convolved).sum(axis=-1, keepdims=True) + rule.norm.epsilon)
        key_head = jnp.arange(heads) % rule.key_heads
        q = unit[key_head] * size**-0.5
        k = unit[rule.key_heads + key_head]
        v = convolved[2 * rule.key_heads :]
        matrix = state.matrices * decay[row, :, None, None]
        delta = beta[row, :, None] * (v - (matrix * k[:, :, None]).sum(axis=1))
        matrix += k[:, :, None] * delta[:, None]
        return out.at[row].set((matrix * q[:, :, None]).sum(axis=1)), DeltaNetState(window[1:], matrix)

    def run_span(index: jax.Array, carry: Any) -> Any:
        out, flat = carry
        span = used_spans[index]
        first = batch.first_rows[span]
        slot = batch.state_slots[span]
        has_previous = batch.start_positions[span] > 0
        state = jax.tree.map(lambda x, like: jnp.where(has_previous, x[slot], 0).reshape(like.shape[1:]), flat, states)
        out, state = jax.lax.fori_loop(first, first + batch.row_counts[span], step, (out, state))
        written = jnp.where(batch.is_tentative[span], slots, slot)  # out of bounds is dropped
        return out, jax.tree.map(lambda x, new: x.at[written].set(new.ravel(), mode="drop"), flat, state)

    # With a slot as one row, XLA cannot choose another layout for the loop, for which it would copy every slot.
    flat = jax.tree.map(lambda array: array.reshape(len(array), -1), states)
    out = jnp.zeros((len(mixed), heads, size), jnp.float32)
    out, flat = jax.lax.fori_loop(0, (batch.row_counts > 0).sum(), run_span, (out, flat))
    return out, jax.tree.map(lambda array, like: array.reshape(like.shape), flat, states)
