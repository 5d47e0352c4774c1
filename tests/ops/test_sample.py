"""The sampler. It is the same C++ at every level, so one level is tested."""

import dataclasses
import functools
import os
from pathlib import Path

import jax
import numpy as np
import pytest

from jinfer.backends import cpu
from jinfer.backends.base import REFERENCE, ReferenceBackend
from jinfer.ops.logits_processors import SamplingContext
from jinfer.ops.sample import NONE_ALLOWED, NOT_FINITE, SamplerState, is_short, settings_of
from jinfer.options.sampling import SAMPLERS, Sampling
from tests.levels import backend_named
from tests.ops.chain import distribution, shares_of
from tests.ops.llama_samplers import Chain

OFF = Sampling(top_k=0, top_p=1.0, min_p=0.0, temperature=1.0, seed=0)
SHARES = np.array([0.05, 0.4, 0.02, 0.25, 0.15, 0.1, 0.03])


@functools.partial(jax.jit, static_argnums=(4, 5))
def jitted(logits, rows, masks, state, backend, short):
    return backend.sample(logits, rows, masks, state, short)


@pytest.fixture(params=[cpu.levels()[-1], pytest.param(REFERENCE, marks=pytest.mark.slow)])
def backend(request):
    return backend_named(request.param)


def bits(tokens, size):
    return np.packbits(np.isin(range(size + -size % 32), tokens), bitorder="little").view(np.int32)


def inputs(logits, settings, history=(), biases=0, allowed=None, breakers=(), reach=2048):
    """Returns a row and a slot for each of `settings`, all with the same logits."""
    size = len(logits)
    count = len(settings)

    def each(row, dtype):
        return np.tile(np.array(row, dtype), (count, 1))

    past = each([*history, *[0] * (4 - len(history) % 4)], np.int32)
    state = SamplerState(
        np.array(settings), each(np.zeros(size) + biases, np.float32), each(bits(breakers, size), "i4"), past
    )
    rows = np.column_stack([np.arange(count), each([len(history), reach], np.int32)]).astype(np.int32)
    return each(logits, np.float32), rows, each(bits(range(size) if allowed is None else allowed, size), "i4"), state


def sample(backend, logits, count=1, **keywords):
    """Samples `count` times, each with another seed."""
    settings = np.tile(settings_of(OFF.take(keywords)), (count, 1))
    settings[:, -len(SAMPLERS) - 2] = np.arange(count)
    return np.asarray(jitted(*inputs(logits, settings, **keywords), backend, False))


def random_sampling(rng, usual=False):
    choices = {
        "top_k": [0, 1, 40, 128, 2999], "top_p": [0.5, 0.95, 1.0], "min_p": [0.0, 0.05], "min_keep": [0, 0, 5],
        "temperature": [0.0, 0.7, 3.0], "dynatemp_range": [0.0, 0.0, 0.5], "dynatemp_exponent": [1.0, 2.0],
        "repeat_penalty": [1.0, 1.3], "frequency_penalty": [0.0, -0.2], "presence_penalty": [0.0, 1.5],
        "repeat_last_n": [-1, 9, 64],
    }  # fmt: skip
    unusual = {
        "dry_multiplier": [0.0, 0.8], "dry_allowed_length": [1, 2, 4], "dry_penalty_last_n": [-1, 30],
        "dry_base": [1.1, 1.75], "top_n_sigma": [-1.0, -1.0, 1.5], "typical_p": [1.0, 1.0, 0.6],
        "xtc_probability": [0.0, 1.0], "xtc_threshold": [0.02, 0.1, 0.6],
        "samplers": [SAMPLERS, tuple(rng.permutation(SAMPLERS)[: rng.integers(10)].tolist())],
    }  # fmt: skip
    chosen = {name: some[rng.integers(len(some))] for name, some in (choices | ({} if usual else unusual)).items()}
    return Sampling(seed=int(rng.integers(2**63)), **chosen)


def case(rng, size):
    """Returns logits, and a history that repeats itself among the likeliest tokens."""
    logits = np.float32(3 * rng.standard_normal(size))
    history = rng.choice(np.argsort(-logits)[:4], 60).tolist()
    return logits, history + history[20:27]


def expected_token(shares, sampling, position):
    seeds = dict(zip(("seed_high", "seed_low"), map(jax.numpy.uint32, divmod(sampling.seed, 1 << 32)), strict=True))
    uniform = np.asarray(SamplingContext(seeds, np.int32(position), None, None, None).uniform(np.arange(len(shares))))
    return (shares / -np.log(uniform.astype(np.float64))).argmax()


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
        ({"top_p": 0, "min_keep": 2}, [1, 3]),
        ({"top_n_sigma": 1}, [1, 3, 4]),
        ({"typical_p": 0.3}, [3, 4]),
        ({"xtc_probability": 1, "xtc_threshold": 0.12}, [0, 2, 4, 5, 6]),
        ({"top_p": 0.7, "temperature": 4, "samplers": "temperature;top_p"}, [0, 1, 3, 4, 5]),
        ({"allowed": [0, 2, 6], "top_k": 2}, [0, 6]),  # the mask comes first
    ],
    ids=str,
)
def test_samples_follow_the_filtered_distribution(backend, settings, kept):
    count = 8000
    shares = np.bincount(sample(backend, np.log(SHARES) + 3, count, **settings), minlength=7) / count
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
        ([3, 2, 1], {"biases": -np.inf}, NONE_ALLOWED),
        ([3, 2, 1], {"allowed": [2]}, 2),
        ([3, 2, 1], {"allowed": []}, NONE_ALLOWED),
        ([3, 2, 1], {"allowed": [0], "biases": -3e38, "repeat_penalty": 1e6}, 0),
        ([3, 2, 1], {"dry_multiplier": 5, "dry_allowed_length": 1}, 1),
        ([3, 2, 1], {"dry_multiplier": 5, "dry_allowed_length": 1, "breakers": [0]}, 0),
        ([3, 2, 1], {"dry_multiplier": 5, "dry_allowed_length": 1, "reach": 0}, 0),
        ([3, 2, 1], {"dry_multiplier": 5}, 0),
        ([3, np.nan, 1], {}, NOT_FINITE),
        ([3, np.inf, 1], {}, NOT_FINITE),
    ],
)
def test_penalties_and_biases(backend, logits, settings, token):
    assert sample(backend, logits, history=[1, 0, 0], temperature=0, **settings)[0] == token


def test_logprobs_are_those_of_the_raw_logits(backend):
    logits, rows, masks, state = inputs(np.log(SHARES) + 5, [settings_of(OFF)], biases=[0, 0, 50, 0, 0, 0, 0])
    sampled = jitted(logits, rows, masks, state, backend, False)
    tokens, values = jax.jit(backend.logprobs)(logits.repeat(2, axis=0), np.int32([-1, sampled[0]]))
    assert tokens[1, :4].tolist() == [2, 1, 3, 4]
    np.testing.assert_allclose(np.exp(values[1, :4]), [0.02, 0.4, 0.25, 0.15], rtol=1e-5)


@pytest.mark.parametrize("short", [False, True])
def test_rows_of_one_slot_each_read_the_history_before_their_position(backend, short):
    settings = [settings_of(OFF.take({"temperature": 0, "presence_penalty": 9}))] * 6
    logits, rows, masks, state = inputs([4, 3, 2, 1], settings, history=[0, 1, 2])
    rows[:, :2] = (-1, 0), (4, 0), (4, 1), (-1, 2), (4, 3), (4, 2)
    assert jitted(logits, rows, masks, state, backend, short).tolist() == [-1, 0, 1, -1, 3, 2]


def test_xtc_acts_as_often_as_it_is_asked_to(backend):
    tokens = sample(backend, np.log(SHARES), 8000, temperature=0, xtc_probability=0.3, xtc_threshold=0.2)
    assert set(tokens) == {1, 3} and (tokens == 3).mean() == pytest.approx(0.3, abs=0.02)


def test_any_chain_samples_what_numpy_samples(backend):
    rng = np.random.default_rng(0)
    logits, history = case(rng, 500)
    samplings = [random_sampling(rng) for _ in range(120)]
    allowed = np.flatnonzero(rng.random(500) < 0.9)
    dry = {"reach": 6, "breakers": history[:1]}
    arguments = inputs(logits, list(map(settings_of, samplings)), history, allowed=allowed, **dry)
    masked = np.where(np.isin(range(500), allowed), logits, -np.inf)
    expected = [expected_token(distribution(masked, s, history, **dry), s, len(history)) for s in samplings]
    assert jitted(*arguments, backend, False).tolist() == expected and len(set(expected)) > 15


def test_numpys_chain_is_that_of_llama_cpp(llama_cpp):
    theirs = Chain(Path(os.environ["JINFER_LLAMA_CPP"]).parent / "lib/libllama.so")
    rng = np.random.default_rng(1)
    for _ in range(200):
        logits, history = case(rng, 200)
        sampling = random_sampling(rng)
        if sampling.top_n_sigma > 0 or sampling.temperature == 0:
            # There, these two set the logits that they drop to -inf, and the samplers after them count those.
            late = [name for name in sampling.samplers if name in ("top_n_sigma", "temperature")][:1]
            early = [name for name in sampling.samplers if name not in ("top_n_sigma", "temperature")]
            sampling = dataclasses.replace(sampling, samplers=(*early, *late))
        shares = shares_of(theirs.logits(logits, sampling, history))
        np.testing.assert_allclose(distribution(logits, sampling, history), shares, atol=1e-4, err_msg=str(sampling))


@pytest.mark.slow
def test_the_short_program_samples_what_the_kernel_samples():
    rng = np.random.default_rng(2)
    logits, history = case(rng, 9001)
    samplings = list(filter(is_short, (random_sampling(rng, usual=True) for _ in range(400))))
    arguments = inputs(logits.round(1), list(map(settings_of, samplings)), history)  # with ties
    short = jitted(*arguments, ReferenceBackend(), True)
    native = jitted(*arguments, backend_named(cpu.levels()[-1]), False)
    assert len(samplings) > 150 and len(set(short.tolist())) > 20
    np.testing.assert_array_equal(short, native)


def test_usual_settings_neither_sort_the_vocabulary_nor_read_the_history_nor_branch():
    qwen = Sampling(top_k=20, min_p=0, presence_penalty=1.5)
    assert all(map(is_short, [Sampling(), qwen, Sampling(temperature=0, top_k=0, repeat_last_n=-1)]))
    logits, rows, masks, state = inputs(np.zeros(248_320), [settings_of(OFF)] * 4, [0] * 262_143)

    def equations(jaxpr):
        for equation in jaxpr.eqns:
            inner = [getattr(value, "jaxpr", None) for value in equation.params.values()]
            yield from (each for some in filter(None, inner) for each in equations(some)) if any(inner) else [equation]
            assert equation.primitive.name not in ("while", "cond", "scan")

    found = list(equations(jitted.trace(logits, rows, masks, state, ReferenceBackend(), True).jaxpr.jaxpr))
    ordered = [each.invars[0].aval.shape[-1] for each in found if each.primitive.name in ("sort", "top_k")]
    assert max(ordered) < 8000
    assert not [each for each in found if 262_144 in each.outvars[0].aval.shape]


def test_each_word_of_the_key_changes_the_noise(backend):
    def tokens(**keywords):
        return sample(backend, np.zeros(50), 40, **keywords)

    assert (tokens() == tokens()).all()
    assert (tokens() == tokens(seed=1 << 32)).mean() < 0.2
    assert (tokens() == tokens(history=[0])).mean() < 0.2
