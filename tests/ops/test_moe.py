"""The mixture of experts, against NumPy."""

import jax
import numpy as np
import pytest

from jinfer.ops.matrix import ExpertWeights, RMSNorm
from jinfer.ops.moe import Experts, add_moe
from tests.levels import is_pallas, placed
from tests.ops.test_linear import assert_close, matrix, normal, rows_of

COUNT = 7
USED = 3
TOKENS = 45


def mix(backend, experts, width, first=0, count=TOKENS, decoding=None):
    router = normal(TOKENS, COUNT, seed=2)
    router[:, 4] = -50  # this expert is idle,
    router[0] = 0  # but for a token that ties on all
    arrays = normal(TOKENS, width), router, normal(TOKENS, width, seed=3), normal(TOKENS, 1, seed=4)
    x, router, shared, logit = (np.roll(array, -first, 0) for array in arrays)
    norm = RMSNorm(0.2 * normal(width, seed=5), 1e-6)
    out = jax.jit(add_moe)(x, norm, router, placed(experts, backend), shared, logit, rows_of(count, backend, decoding))
    return np.asarray(out)[:count], (x, norm, router, shared, logit)


@pytest.mark.parametrize(
    ("names", "width", "inner"),
    [
        (("F32", "F16", "F32"), 40, 21),
        (("F32", "F32"), 64, 48),
        (("Q4_K", "Q8_0", "Q6_K"), 256, 256),
        (("Q4_0", "TQ1_0", "Q8_0"), 256, 256),
    ],
    ids=str,
)
def test_moe(backend, names, width, inner):
    down, downs = matrix(names[-1], COUNT * width, inner, seed=9, offset=32)
    if len(names) == 2:
        both, values = matrix(names[0], COUNT * 2 * inner, width)
        stacks = [ExpertWeights(both, inner), ExpertWeights(both, inner, inner)]
        gates, ups = np.split(values.reshape(COUNT, -1, width), 2, 1)
    else:
        (gate, gates), (up, ups) = (matrix(name, COUNT * inner, width, seed) for seed, name in enumerate(names[:2]))
        stacks = [ExpertWeights(gate, inner), ExpertWeights(up, inner)]
    out, (x, norm, router, shared, logit) = mix(
        backend, Experts(*stacks, ExpertWeights(down, width), USED), width, decoding=2
    )

    gates = gates.reshape(COUNT, inner, width)
    ups = ups.reshape(COUNT, inner, width)
    downs = downs.reshape(COUNT, width, inner)
    expected = x + shared / (1 + np.exp(-logit.astype(np.float64)))
    for t, u in enumerate(x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * norm.weight):
        chosen = np.argsort(-router[t], kind="stable")[:USED]
        for e in chosen:
            a = gates[e] @ u
            expected[t] += (
                np.exp(router[t, e])
                / np.exp(router[t, chosen]).sum()
                * downs[e]
                @ (a / (1 + np.exp(-a)) * (ups[e] @ u))
            )
    float_tolerance = 2e-3 if is_pallas(backend) else 1e-5
    assert_close(out, expected, 0.03 if width == 256 else float_tolerance)


def test_a_token_has_the_same_bits_in_any_batch(exact):
    gate, up, down = (ExpertWeights(matrix("Q8_0", COUNT * 64, 64, seed)[0], 64) for seed in range(3))
    together, _ = mix(exact, Experts(gate, up, down, USED), 64)
    for count in (1, 2, 9, 30):
        np.testing.assert_array_equal(
            mix(exact, Experts(gate, up, down, USED), 64, 7, count)[0], together[7 : 7 + count]
        )
    np.testing.assert_array_equal(mix(exact, Experts(gate, up, down, USED), 64, decoding=3)[0][:3], together[:3])
