"""The gated delta net, in three kernels: the convolution, the recurrence, and the gated norm.

A prefill runs the same recurrence as a step, with the state in registers, so a token's bits do not depend on chunks.
"""

import functools
import operator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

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


class _Place(NamedTuple):
    """A warp has one head of one row, and a lane every 32nd of its channels. The last four are of the row's span."""

    row: jax.Array
    head: jax.Array
    lane: jax.Array
    position: jax.Array
    first: jax.Array
    rows: jax.Array
    start: jax.Array
    slot: jax.Array


@functools.partial(jax.jit, static_argnames="target")
def delta_net(
    inputs: list[jax.Array], rule: Rule, states: list[jax.Array], spans: jax.Array, places: jax.Array, target: Target
) -> tuple[jax.Array, list[jax.Array]]:
    """`inputs` are mixed [T, channels], gate [T, heads * size], beta and alpha [T, heads]. `states` are windows
    [slots, taps - 1, channels] and matrices [slots, heads, size, size]. `spans` [S, 4] has each sequence's first row,
    count, position and slot, and `places` [T, 2] each row's sequence and position, or -1.

    Spans whose results are not wanted may share a slot. Only the first of them runs.
    """
    (mixed, gate, beta, alpha), (windows, matrices) = inputs, states
    rows, (taps, channels), (_, heads, size, _) = len(mixed), rule.convolution.shape, matrices.shape
    key_heads, all_heads = rule.key_heads, channels // size
    repeats = jnp.tril((spans[:, 3:] == spans[:, 3]) & (spans[:, 1] > 0), -1).any(axis=1)
    spans, places = jnp.where(repeats[:, None], 0, spans), jnp.where(repeats[places[:, :1]], jnp.array([0, -1]), places)

    def for_each_head(places: Ref, spans: Ref, body: Any) -> None:
        index, lane = warp()
        row, head = split(index, all_heads)
        sequence, position = load(places, jnp.minimum(row, rows - 1), 8)
        when((row < rows) & (position >= 0))(
            lambda: body(_Place(row, head, lane, position, *load(spans, sequence, 16)))
        )

    def recent(mixed: Ref, windows: Ref, at: _Place, channel: Any) -> list[Any]:
        """A channel's last inputs, up to this row's. Both places are read, so that no load waits for a branch."""
        found, row, first = [], at.row, at.first
        for back in range(taps - 1, 0, -1):
            tap = jnp.minimum(row - first + taps - 1 - back, taps - 2)
            (old,) = load_floats(windows, (at.slot * (taps - 1) + tap) * channels + channel)
            (new,) = load_floats(mixed, jnp.maximum(row - back, first) * channels + channel)
            found.append(jnp.where(at.position < back, 0, jnp.where(row - back < first, old, new)))
        return [*found, *load_floats(mixed, row * channels + channel)]

    def convolve(
        mixed: Ref, beta: Ref, alpha: Ref, rule: Rule, windows: Ref, spans: Ref, places: Ref, out: Ref, rates: Ref
    ) -> None:
        def body(at: _Place) -> None:
            row, head, lane = at[:3]
            own = []
            for start in range(0, size, WARP):
                channel = head * size + lane + start
                weights = [load_floats(rule.convolution, channel, skip=tap * channels)[0] for tap in range(taps)]
                value = dot(weights, recent(mixed, windows, at, channel))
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

        for_each_head(places, spans, body)

    def recur(qkv: Ref, rates: Ref, spans: Ref, out: Ref, matrices: Ref) -> None:
        """Columns of the state are independent. Eight lanes share two of them, and each has every eighth four rows."""
        index, lane = warp()
        (index, octet), (slice, duo) = split(index, size // 8), split(lane, 4)
        (sequence, head), duo = split(index, heads), 4 * octet + duo
        first, count, position, slot = load(spans, sequence, 16)
        key_quad = split(head, key_heads)[1] * (size // 4) + slice
        corner = ((slot * heads + head) * size + 4 * slice) * (size // 2) + duo
        skips = [(start + i) * (size // 2) for start in range(0, size, 32) for i in range(4)]

        def step(row: jax.Array, columns: Any) -> Any:
            quad = row * (channels // 4) + key_quad
            q, k = (
                [x for i in range(0, size // 4, 8) for x in load_floats(qkv, quad, 4, skip=start + i)]
                for start in (0, key_heads * size // 4)
            )
            v = load_floats(qkv, row * (channels // 2) + head * (size // 2) + duo, 2, skip=key_heads * size)
            decay, beta = load_floats(rates, row * heads + head, 2)
            columns = [[x * decay for x in column] for column in columns]
            changes = [beta * (v[j] - across(operator.add, dot(columns[j], k), 8, 4)) for j in range(2)]
            columns = [[fma(k[i], changes[j], x) for i, x in enumerate(columns[j])] for j in range(2)]
            results = [across(operator.add, dot(column, q), 8, 4) for column in columns]
            when(slice == 0)(lambda: store(out, (row * heads + head) * (size // 2) + duo, results))
            return columns

        @when(count > 0)
        def _() -> None:
            stored = zip(*(load_floats(matrices, corner, 2, skip) for skip in skips), strict=True)
            columns = loop(first, first + count, 1, step, [[jnp.where(position > 0, x, 0) for x in c] for c in stored])
            for skip, *both in zip(skips, *columns, strict=True):
                store(matrices, corner, both, skip=skip)

    def gate_and_slide(
        raw: Ref, mixed: Ref, gate: Ref, rule: Rule, spans: Ref, places: Ref, out: Ref, windows: Ref
    ) -> None:
        def body(at: _Place) -> None:
            row, head, lane = at[:3]

            @when(head < heads)
            def _() -> None:
                start = (row * heads + head) * size + lane
                own = [load_floats(raw, start, skip=i)[0] for i in range(0, size, WARP)]
                factor = jax.lax.rsqrt(across(operator.add, dot(own, own)) / size + rule.epsilon)
                for i, value in zip(range(0, size, WARP), own, strict=True):
                    (z,), (weight,) = load_floats(gate, start, skip=i), load_floats(rule.norm, lane, skip=i)
                    store(out, start, [value * factor * weight * (z * sigmoid(z))], skip=i)

            def slide(channel: jax.Array, _: None) -> None:
                for tap, value in enumerate(recent(mixed, windows, at, channel)[1:]):
                    store(windows, at.slot * (taps - 1) * channels + channel, [value], skip=tap * channels)

            when(row == at.first + at.rows - 1)(lambda: loop(head * size + lane, (head + 1) * size, WARP, slide, None))

        for_each_head(places, spans, body)

    blocks, like = -(-rows * all_heads // WARPS), functools.partial(jax.ShapeDtypeStruct, dtype=np.float32)
    convolved = launch(
        convolve,
        blocks,
        [mixed, beta, alpha, rule, windows, spans, places],
        [like(mixed.shape), like((rows, heads, 2))],
        target,
    )
    strips = len(spans) * heads * size // 8 // WARPS
    raw, matrices = launch(recur, strips, [*convolved, spans], [like(gate.shape), matrices], target)
    out, windows = launch(
        gate_and_slide, blocks, [raw, mixed, gate, rule, spans, places], [like(gate.shape), windows], target
    )
    return out, [windows, matrices]
