"""The gated delta net, in three kernels: the convolution, the recurrence, and the gated norm.

A prefill runs the same recurrence as a step, with the state in registers, so a token's bits do not depend on chunks.
"""

import functools
import operator
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.target import Target
from pallas_kernels.threads.arithmetic import dot, fma, sigmoid
from pallas_kernels.threads.control import WARP, WARPS, across, loop, split, warp, when
from pallas_kernels.threads.launch import launch
from pallas_kernels.threads.memory import Ref, load, load_floats, store

HEAD_SIZES = (32, 64, 128)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Rule:
    """The channels are `key_heads` queries, as many keys, then the values, all of one size."""

    convolution: Any  # [taps, channels]
    decay: Any  # [value heads]
    alpha_bias: Any  # [value heads]
    norm: Any  # [size]
    epsilon: float = field(metadata={"static": True})
    key_heads: int = field(metadata={"static": True})
    sigmoid_gate: bool = field(default=False, metadata={"static": True})  # rather than silu


@functools.partial(jax.jit, static_argnames="target")
def delta_net(
    inputs: list[Any], rule: Rule, states: list[jax.Array], spans: jax.Array, places: jax.Array, target: Target
) -> tuple[jax.Array | None, list[jax.Array]]:
    """`inputs` are mixed [T, channels], gate [T, heads * size], beta and alpha [T, heads]. `states` are windows
    [slots, taps - 1, channels] and matrices [slots, heads, size, size]. `spans` [S, 4] has each sequence's first row,
    count, position and slot, and `places` [T, 2] each row's sequence and position, or -1.

    With a negative slot, the state of ~slot is read and nothing is stored. Without a gate there is no output.
    """
    (mixed, gate, beta, alpha), (windows, matrices) = inputs, states
    rows, (taps, channels), (_, heads, size, _) = len(mixed), rule.convolution.shape, matrices.shape
    key_heads, all_heads = rule.key_heads, channels // size

    def for_each_head(places: Ref, count: int, body: Any) -> None:
        """A warp has one of a row's `count` heads, and a lane every 32nd of its channels."""
        index, lane = warp()
        row, head = split(index, count)
        sequence, position = load(places, jnp.minimum(row, rows - 1), 8)
        when((row < rows) & (position >= 0))(lambda: body(sequence, row, head, lane))

    def recent(mixed: Ref, windows: Ref, span: Any, row: jax.Array, channel: jax.Array) -> list[Any]:
        """A channel's last inputs, up to this row's. Both places are read, so that no load waits for a branch."""
        found, (first, _, start, slot) = [], span
        for back in range(taps - 1, 0, -1):
            tap = jnp.minimum(row - first + taps - 1 - back, taps - 2)
            (old,) = load_floats(windows, (_own(slot) * (taps - 1) + tap) * channels + channel)
            (new,) = load_floats(mixed, jnp.maximum(row - back, first) * channels + channel)
            found.append(jnp.where(start + row - first < back, 0, jnp.where(row - back < first, old, new)))
        return [*found, *load_floats(mixed, row * channels + channel)]

    def convolve(
        mixed: Ref, beta: Ref, alpha: Ref, rule: Rule, windows: Ref, spans: Ref, places: Ref, out: Ref, rates: Ref
    ) -> None:
        def body(sequence: jax.Array, row: jax.Array, head: jax.Array, lane: jax.Array) -> None:
            own, span = [], load(spans, sequence, 16)
            for start in range(0, size, WARP):
                channel = head * size + lane + start
                weights = [load_floats(rule.convolution, channel, skip=tap * channels)[0] for tap in range(taps)]
                value = dot(weights, recent(mixed, windows, span, row, channel))
                own.append(value * sigmoid(value))
            unit = jax.lax.rsqrt(across(operator.add, dot(own, own)) + rule.epsilon)
            factor = jnp.where(head < key_heads, unit * size**-0.5, jnp.where(head < 2 * key_heads, unit, 1))
            for i, value in enumerate(own):
                store(out, row * channels + head * size + lane, [value * factor], skip=i * WARP)

            @when((head < heads) & (lane == 0))
            def _() -> None:
                index = row * heads + head
                x = load_floats(alpha, index)[0] + load_floats(rule.alpha_bias, head)[0]
                softplus = jnp.where(x < 0, 0, x) + jnp.log(1 + jnp.exp(-jnp.abs(x)))
                decay = jnp.exp(load_floats(rule.decay, head)[0] * softplus)
                store(rates, index, [decay, sigmoid(load_floats(beta, index)[0])])

        for_each_head(places, all_heads, body)

    def recur(qkv: Ref, rates: Ref, mixed: Ref, spans: Ref, out: Ref, windows: Ref, matrices: Ref) -> None:
        """Columns of the state are independent. Eight lanes share two of them, and each has every eighth four rows.

        A span has more threads than channels, so each also slides the window of one.
        """
        index, lane = warp()
        (sequence, strip), (slice, duo) = split(index, heads * size // 8), split(lane, 4)
        (head, octet), channel = split(strip, size // 8), strip * WARP + lane
        first, count, position, slot = span = load(spans, sequence, 16)
        duo, key_quad = 4 * octet + duo, split(head, key_heads)[1] * (size // 4) + slice
        corner = ((_own(slot) * heads + head) * size + 4 * slice) * (size // 2) + duo
        skips = [(start + i) * (size // 2) for start in range(0, size, 32) for i in range(4)]

        def read(row: jax.Array, start: int) -> list[jax.Array]:
            quad = row * (channels // 4) + key_quad
            return [x for i in range(0, size // 4, 8) for x in load_floats(qkv, quad, 4, skip=start + i)]

        def step(row: jax.Array, columns: Any) -> Any:
            q, k = None if out is None else read(row, 0), read(row, key_heads * size // 4)
            v = load_floats(qkv, row * (channels // 2) + head * (size // 2) + duo, 2, skip=key_heads * size)
            decay, beta = load_floats(rates, row * heads + head, 2)
            columns = [[x * decay for x in column] for column in columns]
            changes = [beta * (v[j] - across(operator.add, dot(columns[j], k), 8, 4)) for j in range(2)]
            columns = [[fma(k[i], changes[j], x) for i, x in enumerate(columns[j])] for j in range(2)]
            if q:
                results = [across(operator.add, dot(column, q), 8, 4) for column in columns]
                when(slice == 0)(lambda: store(out, (row * heads + head) * (size // 2) + duo, results))
            return columns

        def keep(columns: Any) -> None:
            for skip, *both in zip(skips, *columns, strict=True):
                store(matrices, corner, both, skip=skip)

            @when(channel < channels)
            def _() -> None:
                for tap, value in enumerate(recent(mixed, windows, span, first + count - 1, channel)[1:]):
                    store(windows, slot * (taps - 1) * channels + channel, [value], skip=tap * channels)

        @when(count > 0)
        def _() -> None:
            stored = zip(*(load_floats(matrices, corner, 2, skip) for skip in skips), strict=True)
            columns = loop(first, first + count, 1, step, [[jnp.where(position > 0, x, 0) for x in c] for c in stored])
            when(slot >= 0)(lambda: keep(columns))

    def gate_heads(raw: Ref, gate: Ref, norm: Ref, places: Ref, out: Ref) -> None:
        def body(_: jax.Array, row: jax.Array, head: jax.Array, lane: jax.Array) -> None:
            start = (row * heads + head) * size + lane
            own = [load_floats(raw, start, skip=i)[0] for i in range(0, size, WARP)]
            factor = jax.lax.rsqrt(across(operator.add, dot(own, own)) / size + rule.epsilon)
            for i, value in zip(range(0, size, WARP), own, strict=True):
                (z,), (weight,) = load_floats(gate, start, skip=i), load_floats(norm, lane, skip=i)
                opening = sigmoid(z) if rule.sigmoid_gate else z * sigmoid(z)
                store(out, start, [value * factor * weight * opening], skip=i)

        for_each_head(places, heads, body)

    like = functools.partial(jax.ShapeDtypeStruct, dtype=np.float32)
    shapes, out = [like(mixed.shape), like((rows, heads, 2))], None if gate is None else like(gate.shape)
    blocks, strips = -(-rows * all_heads // WARPS), len(spans) * heads * size // 8 // WARPS
    convolved = launch(convolve, blocks, [mixed, beta, alpha, rule, windows, spans, places], shapes, target)
    raw, *states = launch(recur, strips, [*convolved, mixed, spans], [out, windows, matrices], target)
    if gate is None:
        return None, states
    return launch(gate_heads, -(-rows * heads // WARPS), [raw, gate, rule.norm, places], [out], target)[0], states


def _own(slot: jax.Array) -> jax.Array:
    return slot ^ slot >> 31
