"""The delta net, against its formulae in NumPy."""

import dataclasses

import jax
import numpy as np
import pytest

from jinfer.ops.batch import Chunk, pack
from jinfer.ops.delta import DeltaNetState, DeltaRule, delta_net
from jinfer.ops.matrix import RMSNorm
from tests.levels import is_pallas

KEY_HEADS = 2
HEADS = 6
TAPS = 4
LENGTHS = (23, 9)
SLOTS = (2, 0)


def make(size):
    rng = np.random.default_rng(size)
    channels = (2 * KEY_HEADS + HEADS) * size

    def normal(*shape):
        return rng.standard_normal(shape, np.float32)

    rule = DeltaRule(
        normal(TAPS, channels), -0.2 * np.abs(normal(HEADS)), normal(HEADS), RMSNorm(normal(size), 1e-6), KEY_HEADS
    )
    inputs = [[normal(n, width) for width in (channels, HEADS * size, HEADS, HEADS)] for n in LENGTHS]
    inputs[0][3][5] = 100  # past where softplus is a straight line
    return rule, inputs


def unwritten(rule):
    size = len(rule.norm.weight)
    shapes = (TAPS - 1, rule.convolution.shape[1]), (HEADS, size, size)
    return DeltaNetState(*(np.full((3, *shape), np.nan, "f4") for shape in shapes))


def rows_of(inputs, taken):
    arrays = [np.concatenate([inputs[s][i][at : at + n] for s, at, n in taken]) for i in range(4)]
    return [np.pad(x, ((0, 40 - len(x)), (0, 0))) for x in arrays]


def assert_same(ours, theirs):
    jax.tree.map(np.testing.assert_array_equal, ours, theirs)


def run(backend, rule, inputs, steps):
    """Each step says how many more tokens of each sequence it takes. Gives their outputs, and the last states."""
    states = unwritten(rule)
    done = [0, 0]
    outputs = [[], []]
    for counts in steps:
        taken = [(s, done[s], n) for s, n in enumerate(counts) if n]
        batch = pack([Chunk([0] * n, at, [], SLOTS[s]) for s, at, n in taken], 40, 3, 1, backend)
        out, states = jax.jit(delta_net)(*rows_of(inputs, taken), rule, states, batch)
        for (s, _, n), row in zip(taken, batch.spans[:, 0], strict=False):
            outputs[s].append(np.asarray(out)[row : row + n])
            done[s] += n
    assert np.isnan(states.matrices[1]).all()
    return [np.concatenate(parts) for parts in outputs if parts], states


def expected(rule, mixed, gate, beta, alpha):
    def silu(x):
        return x / (1 + np.exp(-x))

    n = len(mixed)
    size = len(rule.norm.weight)
    padded = np.pad(mixed.astype(np.float64), ((TAPS - 1, 0), (0, 0)))
    c = silu(sum(rule.convolution[j] * padded[j : j + n] for j in range(TAPS))).reshape(n, -1, size)
    unit = c / np.sqrt((c * c).sum(-1, keepdims=True) + 1e-6)
    out = np.zeros((n, HEADS, size))
    for head in range(HEADS):
        state = np.zeros((size, size))
        for t in range(n):
            q = unit[t, head % KEY_HEADS] / np.sqrt(size)
            k = unit[t, KEY_HEADS + head % KEY_HEADS]
            state *= np.exp(rule.decay[head] * np.logaddexp(0, alpha[t, head] + rule.alpha_bias[head]))
            state += np.outer(k, (c[t, 2 * KEY_HEADS + head] - k @ state) / (1 + np.exp(-beta[t, head])))
            out[t, head] = q @ state
    return (rule.norm.weight * out / np.sqrt((out * out).mean(-1, keepdims=True) + 1e-6)).reshape(n, -1) * silu(gate)


@pytest.mark.parametrize("size", [128, 22])
def test_two_sequences_in_chunks(backend, size):
    rule, inputs = make(size)
    for out, sequence in zip(run(backend, rule, inputs, [(2, 0), (1, 8), (20, 1)])[0], inputs, strict=True):
        np.testing.assert_allclose(out, expected(rule, *sequence), rtol=1e-3, atol=1e-4)


def test_steps_and_chunks_have_the_same_bits(exact):
    rule, inputs = make(64 if is_pallas(exact) else 48)
    whole = run(dataclasses.replace(exact, threads=1), rule, inputs, [(23, 0), (0, 9)])
    for steps in ([(1, 1)] * 9 + [(1, 0)] * 14, [(2, 3), (3, 2), (18, 4)]):
        assert_same(run(exact, rule, inputs, steps), whole)


@pytest.mark.parametrize(("done", "kept"), [((0, 0), (2, 5)), ((4, 1), (0, 1)), ((0, 3), (0, 4)), ((2, 0), (6, 0))])
def test_a_tentative_run_and_an_advance_over_some_of_it_equal_single_steps(decoder, done, kept):
    rule, inputs = make(64 if is_pallas(decoder) else 48)
    before = run(decoder, rule, inputs, filter(any, [done]))[1]
    taken = [(0, done[0], 6), (1, done[1], 5)]
    mixed, gate, beta, alpha = rows_of(inputs, taken)
    batch = pack([Chunk([0] * n, at, [], ~SLOTS[s]) for s, at, n in taken], 40, 3, 1, decoder)
    out, states = jax.jit(delta_net)(mixed, gate, beta, alpha, rule, before, batch)
    assert_same(states, before)

    def singly(counts):
        steps = [tuple(int(i < at + n) for at, n in zip(done, counts, strict=True)) for i in range(10)]
        return run(decoder, rule, inputs, filter(any, steps))

    first, second = singly((6, 5))[0]
    assert_same(out[:11], np.concatenate([first[done[0] :], second[done[1] :]]))

    spans = np.int32([(0, kept[0], done[0], SLOTS[0]), (0, 0, 0, SLOTS[1]), (6, kept[1], done[1], SLOTS[1])])
    after = singly(kept)[1]
    batch = batch.replace(spans=spans)
    mixed[kept[0] : 6] = np.nan
    assert_same(jax.jit(DeltaRule.advance)(rule, [mixed, beta, alpha], before, batch), after)
    with_gaps, states = jax.jit(delta_net)(mixed, gate, beta, alpha, rule, before, batch)
    assert_same((with_gaps[6 : 6 + kept[1]], states), (out[6 : 6 + kept[1]], after))
