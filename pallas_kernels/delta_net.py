"""The gated delta net, in three kernels: the convolution, the recurrence, and the gated norm.

A prefill runs the same recurrence as a decoding step, with the state in registers, so a token's bits do not depend on
how the prompt is chunked. A decoding step gives each head one thread block, which then does the gated norm too. A
prefill has longer chains of tokens, so it spreads a head over several blocks.
"""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.activations import WRITERS, InputLayout, input_shapes
from pallas_kernels.target import Target, ceil_div
from pallas_kernels.threads.arithmetic import dot, fma, sigmoid
from pallas_kernels.threads.control import div_mod, loop, warp_in_grid, warp_reduce, when
from pallas_kernels.threads.launch import launch
from pallas_kernels.threads.memory import Ref, barrier, load, load_float, load_floats, store
from pallas_kernels.threads.opcodes import WARP, WARPS

HEAD_SIZES = (32, 64, 128)
_STRIP = 8  # the columns of a state that a warp works on together
_GATED_AT_ONCE = 8  # rows, where the recurrence does the gated norm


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


@functools.partial(jax.jit, static_argnames=("is_decoding", "layout", "target"))
def delta_net(
    inputs: list[Any],
    weights: DeltaWeights,
    states: list[jax.Array],
    spans: jax.Array,
    locations: jax.Array,
    is_decoding: bool,
    layout: InputLayout,
    target: Target,
) -> tuple[Any, list[jax.Array]]:
    """Runs one layer's recurrence, and returns its output in a `layout`, and the new states.

    Without a gate there is no output.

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
    recur_gates = is_decoding and gate is not None
    warp_strips = size // _STRIP // WARPS if recur_gates else 1
    span_warps = heads * size // _STRIP // warp_strips

    def for_each_head(locations: Ref, count: int, body: Callable[..., None]) -> None:
        """Gives each warp one of a row's `count` heads."""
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
            """A lane has every 32nd of the head's channels."""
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

    def recur(
        qkv: Ref,
        rates: Ref,
        mixed: Ref,
        gating: Any,
        spans: Ref,
        out: Any,
        windows: Ref,
        matrices: Ref,
        shared: Ref = None,
    ) -> None:
        """Columns of the state are independent. Eight lanes share two of each strip, and have every eighth four rows.

        A span's threads also share out its channels, and slide their windows.
        """
        warp, lane = warp_in_grid()
        sequence, warp_in_span = div_mod(warp, span_warps)
        slice, pair_in_strip = div_mod(lane, 4)
        head, first_strip = div_mod(warp_in_span * warp_strips, size // _STRIP)
        span = _Span(*load(spans, sequence, 16))
        end_row = span.first_row + span.rows
        first_pair = 4 * first_strip + pair_in_strip
        pairs = range(0, 4 * warp_strips, 4)  # the lane's pairs of columns, from its first
        key_head = div_mod(head, key_heads)[1]
        key_quad = key_head * (size // 4) + slice
        corner = ((span.read_slot * heads + head) * size + 4 * slice) * (size // 2) + first_pair
        skips = [(start + i) * (size // 2) for start in range(0, size, 32) for i in range(4)]

        def read_head(row: jax.Array, start: int) -> list[jax.Array]:
            quad = row * (channels // 4) + key_quad
            return [x for i in range(0, size // 4, 8) for x in load_floats(qkv, quad, 4, skip=start + i)]

        def column_dot(column: list[jax.Array], vector: list[jax.Array]) -> jax.Array:
            return warp_reduce(operator.add, dot(column, vector), lanes=8, stride=4)

        def store_results(row: jax.Array, results: list[jax.Array]) -> None:
            buffer = shared if recur_gates else out
            place = div_mod(row, _GATED_AT_ONCE)[1] if recur_gates else row * heads + head
            for i, pair in enumerate(pairs):
                store(buffer, place * (size // 2) + first_pair, results[2 * i : 2 * i + 2], skip=pair)

        def step(row: jax.Array, columns: Any) -> Any:
            q = None if out is None else read_head(row, 0)
            k = read_head(row, key_heads * size // 4)
            value_pair = row * (channels // 2) + head * (size // 2) + first_pair
            v = [x for pair in pairs for x in load_floats(qkv, value_pair, 2, skip=key_heads * size + pair)]
            decay, beta = load_floats(rates, row * heads + head, 2)
            columns = [[x * decay for x in column] for column in columns]
            changes = [beta * (value - column_dot(column, k)) for value, column in zip(v, columns, strict=True)]
            columns = [[fma(k[i], change, x) for i, x in enumerate(columns[j])] for j, change in enumerate(changes)]
            if q:
                results = [column_dot(column, q) for column in columns]
                when(slice == 0)(lambda: store_results(row, results))
            return columns

        def step_and_gate(first: jax.Array, columns: Any) -> Any:
            """Runs as many rows as shared memory has room for, and then the block's warps gate them."""
            end = jnp.minimum(first + _GATED_AT_ONCE, end_row)
            columns = loop(first, end, 1, step, columns)
            barrier()

            def gate_row(row: jax.Array, _: None) -> None:
                gate_head(shared, div_mod(row, _GATED_AT_ONCE)[1], gating, out, row, head, lane)

            loop(first + div_mod(warp, WARPS)[1], end, WARPS, gate_row)
            barrier()
            return columns

        def slide_window(channel: jax.Array, _: None) -> None:
            for tap, value in enumerate(recent_inputs(mixed, windows, span, end_row - 1, channel)[1:]):
                store(windows, span.slot * (taps - 1) * channels + channel, [value], skip=tap * channels)

        def store_state(columns: Any) -> None:
            for i, pair in enumerate(pairs):
                for skip, *values in zip(skips, *columns[2 * i : 2 * i + 2], strict=True):
                    store(matrices, corner, values, skip=skip + pair)
            loop(warp_in_span * WARP + lane, channels, span_warps * WARP, slide_window)

        @when(span.rows > 0)
        def _() -> None:
            columns = []
            for pair in pairs:
                stored = zip(*(load_floats(matrices, corner, 2, skip + pair) for skip in skips), strict=True)
                columns += [[jnp.where(span.start_position > 0, x, 0) for x in column] for column in stored]
            if recur_gates:
                columns = loop(span.first_row, end_row, _GATED_AT_ONCE, step_and_gate, columns)
            else:
                columns = loop(span.first_row, end_row, 1, step, columns)
            when(span.slot >= 0)(lambda: store_state(columns))

    def gate_head(
        raw: Ref, place: jax.Array, gating: Any, out: Any, row: jax.Array, head: jax.Array, lane: jax.Array
    ) -> None:
        """A warp norms and gates the head that `raw` has at a `place`. A lane has four numbers, or repeats another."""
        gate, norm = gating
        head_quads = size // 4
        row_quads = heads * head_quads
        quad_in_head = div_mod(lane, head_quads)[1]
        quad = head * head_quads + quad_in_head
        values = load_floats(raw, place * head_quads + quad_in_head, 4)
        gates = load_floats(gate, row * row_quads + quad, 4)
        norm_weights = load_floats(norm, quad_in_head, 4)
        factor = jax.lax.rsqrt(warp_reduce(operator.add, dot(values, values), head_quads) / size + weights.epsilon)
        results = []
        for value, z, weight in zip(values, gates, norm_weights, strict=True):
            activation = sigmoid(z) if weights.sigmoid_gate else z * sigmoid(z)
            results.append(value * factor * weight * activation)
        WRITERS[layout](out, row, jnp.where(lane < head_quads, quad, row_quads), row_quads, results)

    def gate_heads(raw: Ref, gating: Any, locations: Ref, out: Any) -> None:
        def gate_one(_sequence: jax.Array, row: jax.Array, head: jax.Array, lane: jax.Array) -> None:
            gate_head(raw, row * heads + head, gating, out, row, head, lane)

        for_each_head(locations, heads, gate_one)

    floats = functools.partial(jax.ShapeDtypeStruct, dtype=np.float32)
    qkv, rates = launch(
        convolve,
        ceil_div(rows * all_heads, WARPS),
        [mixed, beta, alpha, weights, windows, spans, locations],
        [floats(mixed.shape), floats((rows, heads, 2))],
        target,
    )

    def launch_recurrence(gating: Any, out: Any, shared: int = 0) -> tuple[Any, list[jax.Array]]:
        blocks = len(spans) * span_warps // WARPS
        inputs = [qkv, rates, mixed, gating, spans]
        result, *new_states = launch(recur, blocks, inputs, [out, windows, matrices], target, shared)
        return result, new_states

    if gate is None:
        return launch_recurrence(None, None)
    gating = gate, weights.norm
    out = input_shapes(layout, rows, heads * size, target)
    if recur_gates:
        return launch_recurrence(gating, out, shared=_GATED_AT_ONCE * size)
    raw, states = launch_recurrence(None, floats(gate.shape))
    (gated,) = launch(gate_heads, ceil_div(rows * heads, WARPS), [raw, gating, locations], [out], target)
    return gated, states
