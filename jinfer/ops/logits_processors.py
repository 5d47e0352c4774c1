"""The samplers of llama-server's chain, in plain JAX. Each maps one row's logits to new ones; -inf drops a token."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

GREEDY = 1e-6  # and any lower temperature
_MOST_DRY_PENALTY = 1e30


class SamplingContext(NamedTuple):
    """One draw's view of its sequence."""

    settings: dict[str, jax.Array]
    position: jax.Array
    recent: jax.Array  # the history's last tokens, newest first; past its start, anything
    reach: jax.Array  # the longest run that DRY counts
    breakers: jax.Array  # bool [V]: the tokens that DRY spares

    def window(self, last_n: jax.Array) -> jax.Array:
        return jnp.where(last_n < 0, self.position, jnp.minimum(last_n, self.position))

    def uniform(self, tokens: jax.Array) -> jax.Array:
        """A hash of the seed, the position and each token, between 0 and 1."""

        def mix(x: jax.Array) -> jax.Array:  # the finalizer of MurmurHash3
            x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
            x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
            return x ^ x >> 16

        golden, low = np.uint32(0x9E3779B9), self.settings["seed_low"]
        key = mix(mix(mix(low + golden) + self.settings["seed_high"]) + self.position.astype(jnp.uint32))
        bits = mix(mix(key + tokens.astype(jnp.uint32) * golden) ^ mix(key + low))
        return ((bits >> 9).astype(jnp.float32) + 0.5) * 2.0**-23


Stage = Callable[[jax.Array, SamplingContext], jax.Array]


def penalties(logits: jax.Array, past: SamplingContext) -> jax.Array:
    s = past.settings
    counted = jnp.arange(len(past.recent)) < past.window(s["repeat_last_n"])
    uses = jnp.zeros(len(logits), jnp.int32).at[past.recent].add(counted.astype(jnp.int32))
    penalised = jnp.where(logits > 0, logits / s["repeat_penalty"], logits * s["repeat_penalty"])
    penalised -= s["presence_penalty"] + uses * s["frequency_penalty"]
    return jnp.where((uses > 0) & (logits > -jnp.inf), jnp.nan_to_num(penalised), logits)


def dry(logits: jax.Array, past: SamplingContext) -> jax.Array:
    """Punishes each token that followed an earlier copy of the newest tokens, by the length of the longest copy."""
    s, age, size = past.settings, jnp.arange(len(past.recent)), past.window(past.settings["dry_penalty_last_n"])

    def extend(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        length, runs = carry
        same = (age + 1 + length < size) & (jnp.roll(past.recent, -1 - length) == past.recent[length])
        return length + 1, runs + ((runs == length) & same)

    _, runs = jax.lax.while_loop(
        lambda carry: (carry[0] < past.reach) & (carry[1].max() == carry[0]), extend, (age[0], jnp.zeros_like(age))
    )
    excess = jnp.zeros(len(logits), runs.dtype).at[past.recent].max(runs) - s["dry_allowed_length"]
    penalty = jnp.minimum(s["dry_multiplier"] * s["dry_base"] ** excess.astype(jnp.float32), _MOST_DRY_PENALTY)
    return jnp.where((excess >= 0) & ~past.breakers, logits - penalty, logits)


def top_n_sigma(logits: jax.Array, past: SamplingContext) -> jax.Array:
    deviation = jnp.nan_to_num(logits.std(where=logits > -jnp.inf), nan=jnp.inf)
    return _keep(logits, logits >= logits.max() - past.settings["top_n_sigma"] * deviation)


def temperature(logits: jax.Array, past: SamplingContext) -> jax.Array:
    value, spread, kept = past.settings["temperature"], past.settings["dynatemp_range"], logits > -jnp.inf
    low, doubt = jnp.maximum(0, value - spread), _entropy(logits) / jnp.log(kept.sum())
    dynamic = low + (value + spread - low) * doubt ** past.settings["dynatemp_exponent"]
    value = jnp.where((spread > 0) & (kept.sum() > 1), dynamic, value)
    best = _keep(logits, jnp.arange(len(logits)) == logits.argmax())
    return jnp.where(value < GREEDY, best, _keep(jnp.nan_to_num(logits / value), kept))


def by_rank(stage: Stage) -> Stage:
    """The stages below want their logits from the best down. This gives them any order."""

    def run(logits: jax.Array, past: SamplingContext) -> jax.Array:
        order = jnp.argsort(-logits, stable=True)
        return logits.at[order].set(stage(logits[order], past), unique_indices=True)

    return run


def top_k(ranked: jax.Array, past: SamplingContext) -> jax.Array:
    return _keep(ranked, jnp.arange(len(ranked)) < past.settings["top_k"])


def typical(ranked: jax.Array, past: SamplingContext) -> jax.Array:
    order = jnp.argsort(jnp.abs(jax.nn.log_softmax(ranked) + _entropy(ranked)), stable=True)
    kept = (_mass_before(ranked[order]) <= past.settings["typical_p"]) | _is_needed(ranked, past)
    return ranked.at[order].set(_keep(ranked[order], kept), unique_indices=True)


def top_p(ranked: jax.Array, past: SamplingContext) -> jax.Array:
    return _keep(ranked, (_mass_before(ranked) < past.settings["top_p"]) | _is_needed(ranked, past))


def min_p(ranked: jax.Array, past: SamplingContext) -> jax.Array:
    return _keep(ranked, (ranked >= ranked[0] + jnp.log(past.settings["min_p"])) | _is_needed(ranked, past))


def xtc(ranked: jax.Array, past: SamplingContext) -> jax.Array:
    """Now and then, drops all but the least likely of the tokens that reach the threshold."""
    s, kept = past.settings, ranked > -jnp.inf
    dropped = (kept & (jax.nn.softmax(ranked) >= s["xtc_threshold"])).sum() - 1
    acts = (past.uniform(jnp.int32(-1)) < s["xtc_probability"]) & (kept.sum() - dropped >= s["min_keep"])
    return _keep(ranked, ~acts | (jnp.arange(len(ranked)) >= dropped))


def _keep(logits: jax.Array, kept: jax.Array) -> jax.Array:
    return jnp.where(kept, logits, -jnp.inf)


def _is_needed(ranked: jax.Array, past: SamplingContext) -> jax.Array:
    return jnp.arange(len(ranked)) < jnp.maximum(1, past.settings["min_keep"])


def _mass_before(logits: jax.Array) -> jax.Array:
    shares = jax.nn.softmax(logits)
    return jnp.cumsum(shares) - shares


def _entropy(logits: jax.Array) -> jax.Array:
    return jax.scipy.special.entr(jax.nn.softmax(logits)).sum()
