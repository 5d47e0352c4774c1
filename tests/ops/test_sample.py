"""The sampler. It is the same C++ at every level, so one level stands for all."""

import jax
import numpy as np
import pytest

from jinfer.ops.backend import REFERENCE, Backend
from jinfer.ops.sample import SETTINGS, Slots, sample

OFF = {"repeat_penalty": 1, "top_p": 1, "temperature": 1, "repeat_last_n": 64, "logprobs": -1}
SHARES = np.array([0.05, 0.4, 0.02, 0.25, 0.15, 0.1, 0.03])
jitted = jax.jit(sample, static_argnums=3)


@pytest.fixture(params=["portable", REFERENCE])
def backend(request):
    return Backend(request.param, threads=2)


def draw(backend, logits, count=1, history=(), biases=0, **settings):
    """Draws `count` times from the same logits, with a slot and a seed for each draw."""
    records = np.zeros(count, SETTINGS)
    for name, value in (OFF | {"seed_low": np.arange(count)} | settings).items():
        records[name] = value
    logits = np.tile(np.float32(logits), (count, 1))
    slots = Slots(
        records.view(np.int32).reshape(count, -1),
        np.zeros_like(logits) + np.float32(biases),
        np.tile(np.int32([*history, 0]), (count, 1)),
    )
    draws = np.column_stack([np.arange(count), np.full(count, len(history))]).astype(np.int32)
    samples, history = jitted(logits, draws, slots, backend)
    return np.asarray(samples.tokens), np.asarray(samples.logprobs), np.asarray(history)


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({}, range(7)),
        ({"temperature": 0}, [1]),
        ({"temperature": 2.5}, range(7)),
        ({"top_k": 3}, [1, 3, 4]),
        ({"top_k": 1000}, range(7)),
        ({"top_p": 0}, [1]),
        ({"top_p": 0.85}, [1, 3, 4, 5]),
        ({"min_p": 0.3}, [1, 3, 4]),
        ({"min_p": 1}, [1]),
        ({"top_k": 3, "top_p": 0.8}, [1, 3]),  # the mass is measured over what top-k left
        ({"top_p": 0.7, "min_p": 0.2, "temperature": 4}, [1, 3, 4]),  # temperature comes last
    ],
    ids=str,
)
def test_draws_follow_the_filtered_distribution(backend, settings, kept):
    count = 8000
    shares = np.bincount(draw(backend, np.log(SHARES) + 3, count, **settings)[0][:, 0], minlength=7) / count
    expected = np.isin(range(7), kept) * SHARES ** (1 / (settings.get("temperature") or 1))
    assert np.flatnonzero(shares).tolist() == list(kept)
    np.testing.assert_allclose(shares, expected / expected.sum(), atol=0.02)


@pytest.mark.parametrize(
    ("logits", "settings", "token"),
    [
        ([3, 2, 1], {}, 0),
        ([3, 2, 1], {"repeat_penalty": 2, "repeat_last_n": 2}, 1),
        ([-1, -1.5, -9], {"repeat_penalty": 2, "repeat_last_n": 2}, 1),
        ([3, 2, 1], {"repeat_penalty": 9, "repeat_last_n": 0}, 0),
        ([3, 2, 1], {"repeat_penalty": 9, "repeat_last_n": -1}, 2),
        ([3, 2.5, 0], {"presence_penalty": 1}, 0),
        ([3, 2.5, 0], {"frequency_penalty": 1}, 1),
        ([3, 2, 1], {"biases": [0, 0, 2.5]}, 2),
        ([3, 2, 1], {"biases": [-np.inf, 0, 0]}, 1),
        ([3, 2, 1], {"biases": -np.inf}, -1),
        ([3, np.nan, 1], {}, -1),
        ([3, np.inf, 1], {}, -1),
    ],
)
def test_penalties_and_biases(backend, logits, settings, token):
    assert draw(backend, logits, history=[1, 0, 0], temperature=0, **settings)[0][0, 0] == token


def test_logprobs_are_those_of_the_raw_logits(backend):
    tokens, logprobs, history = draw(backend, np.log(SHARES) + 5, biases=[0, 0, 50, 0, 0, 0, 0], top_k=1, logprobs=3)
    assert tokens[0, :4].tolist() == [2, 1, 3, 4] and history.tolist() == [[2]]
    np.testing.assert_allclose(np.exp(logprobs[0, :4]), [0.02, 0.4, 0.25, 0.15], rtol=1e-5)


def test_the_kernel_draws_what_the_reference_draws():
    rng, count = np.random.default_rng(0), 300
    logits, history = 3 * rng.standard_normal(3000), rng.integers(0, 3000, 500)
    settings = {
        "top_k": rng.choice([0, 1, 40, 2999], count),
        "top_p": rng.choice([0.5, 0.95, 1], count),
        "min_p": rng.choice([0, 0.05], count),
        "temperature": rng.choice([0, 0.7, 3], count),
        "repeat_penalty": rng.choice([1, 1.3], count),
        "frequency_penalty": rng.choice([0, -1], count),
        "repeat_last_n": rng.choice([-1, 64], count),
        "seed_high": rng.integers(0, 2**32, count),
    }
    ours, theirs = (
        draw(Backend(name), logits, count, history, **settings)[0][:, 0] for name in ("portable", REFERENCE)
    )
    np.testing.assert_array_equal(ours, theirs)
    assert len(set(ours)) > 30


def test_each_word_of_the_key_changes_the_noise(backend):
    def tokens(**settings):
        return draw(backend, np.zeros(50), 40, **settings)[0][:, 0]

    assert (tokens() == tokens()).all()
    assert (tokens() == tokens(seed_high=1)).mean() < 0.2
    assert (tokens() == tokens(history=[0])).mean() < 0.2
