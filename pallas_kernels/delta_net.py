"""The gated delta net, in three kernels: the convolution, the recurrence, and the gated norm.

A prefill runs the same recurrence as a decoding step, with the state in registers, so a token's bits do not depend on
how the prompt is chunked.
"""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.target import Target, ceil_div
from pallas_kernels.threads.arithmetic import dot, fma, sigmoid
from pallas_kernels.threads.control import div_mod, loop, warp_in_grid, warp_reduce, when
from pallas_kernels.threads.launch import launch
from pallas_kernels.threads.memory import Ref, load, load_float, load_floats, store
from pallas_kernels.threads.opcodes import WARP, WARPS

HEAD_SIZES = (32, 64, 128)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DeltaWeights:
    """The weights of one layer. The channels are `key_heads` queries, as many keys, and then the values."""

    convolution: Any  # [taps, channels]
    decay: Any  # [value heads]
    alpha_bias: Any  # [value heads]
    norm: Any  # [size]
    epsilon: float = field(metadata={"static": True})
    key_heads: int = field(metadata={"static": True})
    sigmoid_gate: bool = field(default=False, metadata={"static": True})  # rather than silu


class _Span(NamedTuple):
    """The rows of one sequence in the batch."""

    first_row: jax.Array
    rows: jax.Array
    start_position: jax.Array
    slot: jax.Array  # if it is negative, the state of ~slot is read and nothing is stored

    @property
    def read_slot(self) -> jax.Array:
        return self.slot ^ self.slot >> 31


@functools.partial(jax.jit, static_argnames="target")
def delta_net(
    inputs: list[Any],
    weights: DeltaWeights,
    states: list[jax.Array],
    spans: jax.Array,
    locations: jax.Array,
    target: Target,
) -> tuple[jax.Array | None, list[jax.Array]]:
    """Runs one layer's recurrence, and returns its output and the new states. Without a gate there is no output.

    inputs:    mixed [T, channels], gate [T, heads * size], and beta and alpha [T, heads]
    states:    windows [slots, taps - 1, channels] and matrices [slots, heads, size, size]
    spans:     [S, 4], a `_Span` for each sequence
    locations: [T, 2], each row's sequence and position, or -1
    """
    mixed, gate, beta, alpha = inputs
    windows, matrices = states
    rows = len(mixed)
    taps, channels = weights.convolution.shape
    _, heads, size, _ = matrices.shape
    key_heads = weights.key_heads
    all_heads = channels // size

    def for_each_head(locations: Ref, count: int, body: Callable[..., None]) -> None:
        """Gives each warp one of a row's `count` heads. A lane has every 32nd of its channels."""
        warp, lane = warp_in_grid()
        row, head = div_mod(warp, count)
        sequence, position = load(locations, jnp.minimum(row, rows - 1), 8)
        when((row < rows) & (position >= 0))(lambda: body(sequence, row, head, lane))

    def recent_inputs(mixed: Ref, windows: Ref, span: _Span, row: jax.Array, channel: jax.Array) -> list[Any]:
        """Loads a channel's last inputs, up to this row's. Both sources are read, so no load waits for a branch."""
        first = span.first_row
        values = []
        for back in range(taps - 1, 0, -1):
            tap = jnp.minimum(row - first + taps - 1 - back, taps - 2)
            from_window = load_float(windows, (span.read_slot * (taps - 1) + tap) * channels + channel)
            from_batch = load_float(mixed, jnp.maximum(row - back, first) * channels + channel)
            is_before_start = span.start_position + row - first < back
            value = jnp.where(row - back < first, from_window, from_batch)
            values.append(jnp.where(is_before_start, 0, value))
        return [*values, load_float(mixed, row * channels + channel)]

    def convolve(
        mixed: Ref, beta: Ref, alpha: Ref, weights: Any, windows: Ref, spans: Ref, locations: Ref, out: Ref, rates: Ref
    ) -> None:
        def convolve_head(sequence: jax.Array, row: jax.Array, head: jax.Array, lane: jax.Array) -> None:
            span = _Span(*load(spans, sequence, 16))
            values = []
            for start in range(0, size, WARP):
                channel = head * size + lane + start
                filter = [load_float(weights.convolution, channel, skip=tap * channels) for tap in range(taps)]
                value = dot(filter, recent_inputs(mixed, windows, span, row, channel))
                values.append(value * sigmoid(value))
            # Queries and keys get a length of 1, and queries the attention scale too.
            inverse_length = jax.lax.rsqrt(warp_reduce(operator.add, dot(values, values)) + weights.epsilon)
            is_query = head < key_heads
            query_factor = inverse_length * size**-0.5
            factor = jnp.where(is_query, query_factor, jnp.where(head < 2 * key_heads, inverse_length, 1))
            for i, value in enumerate(values):
                store(out, row * channels + head * size + lane, [value * factor], skip=i * WARP)

            @when((head < heads) & (lane == 0))
            def _() -> None:
                index = row * heads + head
                x = load_float(alpha, index) + load_float(weights.alpha_bias, head)
                softplus = jnp.where(x < 0, 0, x) + jnp.log(1 + jnp.exp(-jnp.abs(x)))
                decay = jnp.exp(load_float(weights.decay, head) * softplus)
                store(rates, index, [decay, sigmoid(load_float(beta, index))])

        for_each_head(locations, all_heads, convolve_head)

    def recur(qkv: Ref, rates: Ref, mixed: Ref, spans: Ref, out: Ref, windows: Ref, matrices: Ref) -> None:
        """Columns of the state are independent. Eight lanes share two of them, and each has every eighth four rows.

        A span has more threads than channels, so each thread also slides the window of one channel.
        """
        warp, lane = warp_in_grid()
        sequence, strip = div_mod(warp, heads * size // 8)
        slice, pair_in_octet = div_mod(lane, 4)
        head, octet = div_mod(strip, size // 8)
        channel = strip * WARP + lane
        span = _Span(*load(spans, sequence, 16))
        column_pair = 4 * octet + pair_in_octet
        key_head = div_mod(head, key_heads)[1]
        key_quad = key_head * (size // 4) + slice
        corner = ((span.read_slot * heads + head) * size + 4 * slice) * (size // 2) + column_pair
        skips = [(start + i) * (size // 2) for start in range(0, size, 32) for i in range(4)]

        def read_head(row: jax.Array, start: int) -> list[jax.Array]:
            quad = row * (channels // 4) + key_quad
            return [x for i in range(0, size // 4, 8) for x in load_floats(qkv, quad, 4, skip=start + i)]

        def column_dot(column: list[jax.Array], vector: list[jax.Array]) -> jax.Array:
            return warp_reduce(operator.add, dot(column, vector), lanes=8, stride=4)

        def step(row: jax.Array, columns: Any) -> Any:
            q = None if out is None else read_head(row, 0)
            k = read_head(row, key_heads * size // 4)
            v = load_floats(qkv, row * (channels // 2) + head * (size // 2) + column_pair, 2, skip=key_heads * size)
            decay, beta = load_floats(rates, row * heads + head, 2)
            columns = [[x * decay for x in column] for column in columns]
            changes = [beta * (v[j] - column_dot(columns[j], k)) for j in range(2)]
            columns = [[fma(k[i], changes[j], x) for i, x in enumerate(columns[j])] for j in range(2)]
            if q:
                results = [column_dot(column, q) for column in columns]
                when(slice == 0)(lambda: store(out, (row * heads + head) * (size // 2) + column_pair, results))
            return columns

        def store_state(columns: Any) -> None:
            for skip, *pair in zip(skips, *columns, strict=True):
                store(matrices, corner, pair, skip=skip)

            @when(channel < channels)
            def _() -> None:
                last_row = span.first_row + span.rows - 1
                for tap, value in enumerate(recent_inputs(mixed, windows, span, last_row, channel)[1:]):
                    store(windows, span.slot * (taps - 1) * channels + channel, [value], skip=tap * channels)

        @when(span.rows > 0)
        def _() -> None:
            stored = zip(*(load_floats(matrices, corner, 2, skip) for skip in skips), strict=True)
            end_row = span.first_row + span.rows
            columns = [[jnp.where(span.start_position > 0, x, 0) for x in column] for column in stored]
            columns = loop(span.first_row, end_row, 1, step, columns)
            when(span.slot >= 0)(lambda: store_state(columns))

    def gate_heads(raw: Ref, gate: Ref, norm: Ref, locations: Ref, out: Ref) -> None:
        def gate_head(_sequence: jax.Array, row: jax.Array, head: jax.Array, lane: jax.Array) -> None:
            start = (row * heads + head) * size + lane
            skips = range(0, size, WARP)
            values = [load_float(raw, start, skip) for skip in skips]
            factor = jax.lax.rsqrt(warp_reduce(operator.add, dot(values, values)) / size + weights.epsilon)
            for skip, value in zip(skips, values, strict=True):
                z = load_float(gate, start, skip)
                weight = load_float(norm, lane, skip)
                activation = sigmoid(z) if weights.sigmoid_gate else z * sigmoid(z)
                store(out, start, [value * factor * weight * activation], skip=skip)

        for_each_head(locations, heads, gate_head)

    floats = functools.partial(jax.ShapeDtypeStruct, dtype=np.float32)
    qkv, rates = launch(
        convolve,
        ceil_div(rows * all_heads, WARPS),
        [mixed, beta, alpha, weights, windows, spans, locations],
        [floats(mixed.shape), floats((rows, heads, 2))],
        target,
    )
    out = None if gate is None else floats(gate.shape)
    blocks = len(spans) * heads * size // 8 // WARPS
    raw, *states = launch(recur, blocks, [qkv, rates, mixed, spans], [out, windows, matrices], target)
    if gate is None:
        return None, states
    (gated,) = launch(gate_heads, ceil_div(rows * heads, WARPS), [raw, gate, weights.norm, locations], [out], target)
    return gated, states
