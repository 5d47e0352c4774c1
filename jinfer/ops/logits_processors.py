"""The logits processors of llama-server's sampler chain. Each maps one row's logits to new ones; -inf drops a token."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

GREEDY = 1e-6  # and any lower temperature
_MOST_DRY_PENALTY = 1e30


class SamplingContext(NamedTuple):
    """What sampling one token needs to know of its sequence."""

    settings: dict[str, jax.Array]
    position: jax.Array
    recent: jax.Array  # the history's last tokens, newest first; past its start, anything
    reach: jax.Array  # the longest run that DRY counts
    breakers: jax.Array  # bool [V]: the tokens that DRY spares

    def window(self, last_n: jax.Array) -> jax.Array:
        return jnp.where(last_n < 0, self.position, jnp.minimum(last_n, self.position))

    def uniform(self, tokens: jax.Array) -> jax.Array:
        """Hashes the seed, the position and each token to a number between 0 and 1."""

        def mix(x: jax.Array) -> jax.Array:  # the finalizer of MurmurHash3
            x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
            x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
            return x ^ x >> 16

        golden = np.uint32(0x9E3779B9)
        low = self.settings["seed_low"]
        key = mix(mix(mix(low + golden) + self.settings["seed_high"]) + self.position.astype(jnp.uint32))
        bits = mix(mix(key + tokens.astype(jnp.uint32) * golden) ^ mix(key + low))
        return ((bits >> 9).astype(jnp.float32) + 0.5) * 2.0**-23


Processor = Callable[[jax.Array, SamplingContext], jax.Array]


def penalties(logits: jax.Array, context: SamplingContext) -> jax.Array:
    """Applies the repeat, presence and frequency penalties."""
    settings = context.settings
    counted = jnp.arange(len(context.recent)) < context.window(settings["repeat_last_n"])
    uses = jnp.zeros(len(logits), jnp.int32).at[context.recent].add(counted.astype(jnp.int32))
    penalised = jnp.where(logits > 0, logits / settings["repeat_penalty"], logits * settings["repeat_penalty"])
    penalised -= settings["presence_penalty"] + uses * settings["frequency_penalty"]
    return jnp.where((uses > 0) & (logits > -jnp.inf), jnp.nan_to_num(penalised), logits)


def dry(logits: jax.Array, context: SamplingContext) -> jax.Array:
    """Penalises each token that followed an earlier copy of the newest tokens, by the length of the longest copy."""
    settings = context.settings
    age = jnp.arange(len(context.recent))
    size = context.window(settings["dry_penalty_last_n"])

    def extend(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        length, runs = carry
        same = (age + 1 + length < size) & (jnp.roll(context.recent, -1 - length) == context.recent[length])
        return length + 1, runs + ((runs == length) & same)

    def can_extend(carry: tuple[jax.Array, jax.Array]) -> jax.Array:
        length, runs = carry
        return (length < context.reach) & (runs.max() == length)

    _, runs = jax.lax.while_loop(can_extend, extend, (age[0], jnp.zeros_like(age)))
    excess = jnp.zeros(len(logits), runs.dtype).at[context.recent].max(runs) - settings["dry_allowed_length"]
    penalty = jnp.minimum(
        settings["dry_multiplier"] * settings["dry_base"] ** excess.astype(jnp.float32), _MOST_DRY_PENALTY
    )
    return jnp.where((excess >= 0) & ~context.breakers, logits - penalty, logits)


def top_n_sigma(logits: jax.Array, context: SamplingContext) -> jax.Array:
    deviation = jnp.nan_to_num(logits.std(where=logits > -jnp.inf), nan=jnp.inf)
    return _keep(logits, logits >= logits.max() - context.settings["top_n_sigma"] * deviation)


def temperature(logits: jax.Array, context: SamplingContext) -> jax.Array:
    """Divides by the temperature. A dynamic temperature rises with the entropy."""
    value = context.settings["temperature"]
    spread = context.settings["dynatemp_range"]
    kept = logits > -jnp.inf
    low = jnp.maximum(0, value - spread)
    relative_entropy = _entropy(logits) / jnp.log(kept.sum())
    dynamic = low + (value + spread - low) * relative_entropy ** context.settings["dynatemp_exponent"]
    value = jnp.where((spread > 0) & (kept.sum() > 1), dynamic, value)
    best = _keep(logits, jnp.arange(len(logits)) == logits.argmax())
    return jnp.where(value < GREEDY, best, _keep(jnp.nan_to_num(logits / value), kept))


def by_rank(processor: Processor) -> Processor:
    """Lets one of the processors below, which take sorted logits, work on logits in any order."""

    def run(logits: jax.Array, context: SamplingContext) -> jax.Array:
        order = jnp.argsort(-logits, stable=True)
        return logits.at[order].set(processor(logits[order], context), unique_indices=True)

    return run


def top_k(ranked: jax.Array, context: SamplingContext) -> jax.Array:
    return _keep(ranked, jnp.arange(len(ranked)) < context.settings["top_k"])


def typical(ranked: jax.Array, context: SamplingContext) -> jax.Array:
    order = jnp.argsort(jnp.abs(jax.nn.log_softmax(ranked) + _entropy(ranked)), stable=True)
    kept = (_mass_before(ranked[order]) <= context.settings["typical_p"]) | _is_needed(ranked, context)
    return ranked.at[order].set(_keep(ranked[order], kept), unique_indices=True)


def top_p(ranked: jax.Array, context: SamplingContext) -> jax.Array:
    return _keep(ranked, (_mass_before(ranked) < context.settings["top_p"]) | _is_needed(ranked, context))


def min_p(ranked: jax.Array, context: SamplingContext) -> jax.Array:
    return _keep(ranked, (ranked >= ranked[0] + jnp.log(context.settings["min_p"])) | _is_needed(ranked, context))


def xtc(ranked: jax.Array, context: SamplingContext) -> jax.Array:
    """Drops, with some probability, all but the least likely of the tokens that reach the threshold."""
    settings = context.settings
    kept = ranked > -jnp.inf
    dropped = (kept & (jax.nn.softmax(ranked) >= settings["xtc_threshold"])).sum() - 1
    acts = (context.uniform(jnp.int32(-1)) < settings["xtc_probability"]) & (
        kept.sum() - dropped >= settings["min_keep"]
    )
    return _keep(ranked, ~acts | (jnp.arange(len(ranked)) >= dropped))


def _keep(logits: jax.Array, kept: jax.Array) -> jax.Array:
    return jnp.where(kept, logits, -jnp.inf)


def _is_needed(ranked: jax.Array, context: SamplingContext) -> jax.Array:
    return jnp.arange(len(ranked)) < jnp.maximum(1, context.settings["min_keep"])


def _mass_before(logits: jax.Array) -> jax.Array:
    shares = jax.nn.softmax(logits)
    return jnp.cumsum(shares) - shares


def _entropy(logits: jax.Array) -> jax.Array:
    return jax.scipy.special.entr(jax.nn.softmax(logits)).sum()
