"""Logits that are not finite stop the engine, so no request may sample anything but a token from those that are."""

import random

import jax
import numpy as np

from jinfer.backends.registry import choose_backend
from jinfer.ops.sample import SamplerState, settings_of
from jinfer.options.sampling import SAMPLERS, Sampling

ROWS = 3000
VOCABULARY = 70
TINY = 1e-30
EXTREMES = {
    "repeat_penalty": [0.001, 1e6],
    "presence_penalty": [-1e6, 1e6],
    "frequency_penalty": [-1e6, 1e6],
    "dry_multiplier": [TINY, 1e6],
    "dry_base": [1, 1e6],
    "top_n_sigma": [TINY, 1e6],
    "top_k": [0, 2],
    "typical_p": [0, TINY],
    "top_p": [0, TINY, 1],
    "min_p": [0, TINY, 1],
    "min_keep": [2, 2**31 - 1],
    "xtc_probability": [1],
    "xtc_threshold": [0, 1],
    "temperature": [0, 1e-6, 1e6],
    "dynatemp_range": [TINY, 1e6],
    "dynatemp_exponent": [0, 0.5, 1e6],
}
BIASES = [1e30, -1e30, -3.4e38, 1e10, 2.0**51, 2.0**52, 2.0**53]  # near the last, a double's sum is coarse


def test_any_options_sample_a_token_from_finite_logits():
    chance = random.Random(0)
    noise = np.random.default_rng(0)
    settings = []
    biases = np.zeros((ROWS, VOCABULARY), np.float32)
    for row in range(ROWS):
        options = {name: chance.choice(values) for name, values in EXTREMES.items() if chance.random() < 0.6}
        options["samplers"] = chance.sample(SAMPLERS, chance.randint(1, len(SAMPLERS)))
        settings.append(settings_of(Sampling(seed=row).take(options)))
        biases[row, : chance.choice([0, 1, 2, 2, VOCABULARY])] = chance.choice(BIASES)
    logits = (noise.standard_normal(biases.shape) * noise.choice([0, 1, 30], (ROWS, 1))).astype(np.float32)
    state = SamplerState(
        np.stack(settings), biases, np.zeros((ROWS, 3), np.int32), noise.integers(0, 3, (ROWS, 64), np.int32)
    )
    rows = np.array([(row, 60, 60) for row in range(ROWS)], np.int32)
    masks = np.full((ROWS, 3), -1, np.int32)
    tokens = np.asarray(jax.jit(choose_backend(1).sample)(logits, rows, masks, state))
    assert set(tokens.tolist()) <= set(range(VOCABULARY))
