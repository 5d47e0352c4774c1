"""The delta net, against its formulae in NumPy."""

import dataclasses

import jax
import numpy as np
import pytest

from jinfer.ops.batch import Chunk, pack
from jinfer.ops.delta import DeltaRule, States, delta_net
from jinfer.ops.matrix import Norm

KEY_HEADS, HEADS, TAPS, LENGTHS, SLOTS = 2, 6, 4, (23, 9), (2, 0)


def make(size):
    rng, channels = np.random.default_rng(size), (2 * KEY_HEADS + HEADS) * size

    def normal(*shape):
        return rng.standard_normal(shape, np.float32)

    rule = DeltaRule(
        normal(TAPS, channels), -0.2 * np.abs(normal(HEADS)), normal(HEADS), Norm(normal(size), 1e-6), KEY_HEADS
    )
    inputs = [[normal(n, width) for width in (channels, HEADS * size, HEADS, HEADS)] for n in LENGTHS]
    inputs[0][3][5] = 100  # past where softplus is a straight line
    return rule, inputs


def run(backend, rule, inputs, steps):
    """Each step says how many more tokens of each sequence it takes. The slots start full of NaN."""
    size, done, outputs = len(rule.norm.weight), [0, 0], [[], []]
    states = States(
        *(np.full((3, *s), np.nan, "f4") for s in ((TAPS - 1, rule.convolution.shape[1]), (HEADS, size, size)))
    )
    for counts in steps:
        taken = [(s, done[s], n) for s, n in enumerate(counts) if n]
        batch = pack([Chunk([0] * n, at, [], SLOTS[s]) for s, at, n in taken], 40, 3, 1, backend)
        arrays = [np.concatenate([inputs[s][i][at : at + n] for s, at, n in taken]) for i in range(4)]
        out, states = jax.jit(delta_net)(*(np.pad(x, ((0, 40 - len(x)), (0, 0))) for x in arrays), rule, states, batch)
        for (s, _, n), row in zip(taken, batch.spans[:, 0], strict=False):
            outputs[s].append(np.asarray(out)[row : row + n])
            done[s] += n
    assert np.isnan(states.matrices[1]).all()
    return [np.concatenate(parts) for parts in outputs]


def expected(rule, mixed, gate, beta, alpha):
    def silu(x):
        return x / (1 + np.exp(-x))

    n, size = len(mixed), len(rule.norm.weight)
    padded = np.pad(mixed.astype(np.float64), ((TAPS - 1, 0), (0, 0)))
    c = silu(sum(rule.convolution[j] * padded[j : j + n] for j in range(TAPS))).reshape(n, -1, size)
    unit, out = c / np.sqrt((c * c).sum(-1, keepdims=True) + 1e-6), np.zeros((n, HEADS, size))
    for head in range(HEADS):
        state = np.zeros((size, size))
        for t in range(n):
            q, k = unit[t, head % KEY_HEADS] / np.sqrt(size), unit[t, KEY_HEADS + head % KEY_HEADS]
            state *= np.exp(rule.decay[head] * np.logaddexp(0, alpha[t, head] + rule.alpha_bias[head]))
            state += np.outer(k, (c[t, 2 * KEY_HEADS + head] - k @ state) / (1 + np.exp(-beta[t, head])))
            out[t, head] = q @ state
    return (rule.norm.weight * out / np.sqrt((out * out).mean(-1, keepdims=True) + 1e-6)).reshape(n, -1) * silu(gate)


@pytest.mark.parametrize("size", [128, 22])
def test_two_sequences_in_chunks(backend, size):
    rule, inputs = make(size)
    for out, sequence in zip(run(backend, rule, inputs, [(2, 0), (1, 8), (20, 1)]), inputs, strict=True):
        np.testing.assert_allclose(out, expected(rule, *sequence), rtol=1e-3, atol=1e-4)


def test_steps_and_chunks_have_the_same_bits(exact):
    rule, inputs = make(64 if exact.target else 48)
    whole = run(dataclasses.replace(exact, threads=1), rule, inputs, [(23, 0), (0, 9)])
    for steps in ([(1, 1)] * 9 + [(1, 0)] * 14, [(2, 3), (3, 2), (18, 4)]):
        for ours, theirs in zip(run(exact, rule, inputs, steps), whole, strict=True):
            np.testing.assert_array_equal(ours, theirs)


def test_spans_that_share_a_slot_touch_no_other(backend):
    rule, (inputs, _) = make(32)
    states = States(np.ones((3, TAPS - 1, 320), "f4"), np.ones((3, HEADS, 32, 32), "f4"))
    batches = [pack([Chunk([0], 5, [], slot) for slot in slots], 23, 3, 1, backend) for slots in ((0, 2, 2), (0,))]
    (out, shared), (alone, own) = (jax.jit(delta_net)(*inputs, rule, states, batch) for batch in batches)
    np.testing.assert_array_equal(out[0], alone[0])
    np.testing.assert_array_equal(shared.matrices[:2], own.matrices[:2])
