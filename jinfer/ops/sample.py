"""Sampling: the logit bias and a mask, then llama-server's sampler chain, then one random choice.

The choice takes the largest of logit + Gumbel noise. The noise is a hash of the seed, the position and the token, so a
sample depends on nothing else.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jinfer.ops import logits_processors
from jinfer.ops.batch import Array
from jinfer.ops.logits_processors import SamplingContext, by_rank
from jinfer.options.sampling import MAX_LOGPROBS, SAMPLERS, Sampling

# These take the place of a token.
NOT_FINITE = -1
NONE_ALLOWED = -2

SHORTLIST = 128
SHORT_WINDOW = 256
_BLOCK = 32

# One sequence's settings, as the words of `Settings` in sample.h.
_FLOATS = (
    *("repeat_penalty", "presence_penalty", "frequency_penalty", "dry_multiplier", "dry_base", "top_n_sigma"),
    *("typical_p", "top_p", "min_p", "xtc_probability", "xtc_threshold"),
    *("temperature", "dynatemp_range", "dynatemp_exponent"),
)
_INTEGERS = "repeat_last_n", "dry_allowed_length", "dry_penalty_last_n", "top_k", "min_keep"
SETTINGS = np.dtype(
    [(name, "f4") for name in _FLOATS]
    + [(name, "i4") for name in _INTEGERS]
    + [("chain_length", "i4"), ("seed_low", "u4"), ("seed_high", "u4"), ("chain", "i4", len(SAMPLERS))]
)

_PROCESSORS = {
    "penalties": logits_processors.penalties,
    "dry": logits_processors.dry,
    "top_n_sigma": logits_processors.top_n_sigma,
    "top_k": by_rank(logits_processors.top_k),
    "typ_p": by_rank(logits_processors.typical),
    "top_p": by_rank(logits_processors.top_p),
    "min_p": by_rank(logits_processors.min_p),
    "xtc": by_rank(logits_processors.xtc),
    "temperature": logits_processors.temperature,
}
# The short chain sorts the best tokens once, after the penalties.
_SHORT_CHAIN = {
    "penalties": logits_processors.penalties,
    "top_k": logits_processors.top_k,
    "top_p": logits_processors.top_p,
    "min_p": logits_processors.min_p,
    "temperature": logits_processors.temperature,
}


class SamplerState(struct.PyTreeNode):
    """What the sampler knows of each running sequence. In a set of tokens, token t is bit t % 32 of word t // 32."""

    settings: Array  # int32 [S, words of SETTINGS]
    biases: Array  # float32 [S, V]
    breakers: Array  # int32 [S, V / 32]: the tokens that DRY spares
    history: Array  # int32 [S, context]


def settings_of(sampling: Sampling) -> np.ndarray:
    """Packs the settings into a row of `SamplerState.settings`."""
    chain = [SAMPLERS.index(name) for name in sampling.chain]
    values = [getattr(sampling, name) for name in _FLOATS + _INTEGERS]
    high, low = divmod(sampling.seed, 1 << 32)
    padded = chain + [-1] * (len(SAMPLERS) - len(chain))
    return np.array([(*values, len(chain), low, high, padded)], SETTINGS).view(np.int32)


def is_short(sampling: Sampling) -> bool:
    """Tells whether the best SHORTLIST tokens and the last SHORT_WINDOW of the history decide a sample."""
    chain = sampling.chain
    narrow = sampling.top_k <= SHORTLIST if "top_k" in chain else sampling.is_greedy
    recent = "penalties" not in chain or 0 <= sampling.repeat_last_n <= SHORT_WINDOW
    return narrow and recent and chain == [name for name in _SHORT_CHAIN if name in chain]


@jax.named_scope("sample")
def sample(logits: jax.Array, rows: Array, masks: Array, state: SamplerState, short: bool = False) -> jax.Array:
    """Samples a token for each row of logits [R, V], among those in its mask [R, V / 32]. It defines `Backend.sample`.

    rows [R, 3] holds each row's slot, the position to fill and DRY's reach. A row reads its slot's history before that
    position. A slot of -1 skips the row, whose token is then -1. `short` promises that `is_short` holds for every other
    row. The reference then neither sorts the vocabulary nor branches, which would make a GPU's host wait.
    """
    sample_row = functools.partial(_sample_row, state=jax.tree.map(jnp.asarray, state), short=short)
    is_skipped = rows[:, 0] < 0
    if short:
        return jnp.where(is_skipped, -1, jax.vmap(sample_row)(logits, rows, masks))

    def sample_or_skip(arguments: tuple[jax.Array, ...]) -> jax.Array:
        skips, *operands = arguments
        return jax.lax.cond(skips, lambda *_: jnp.int32(-1), sample_row, *operands)

    return jax.lax.map(sample_or_skip, (is_skipped, logits, rows, masks))


@jax.named_scope("logprobs")
def logprobs(logits: jax.Array, tokens: Array) -> tuple[jax.Array, jax.Array]:
    """Lists each row's token of `tokens` [R] and then its likeliest tokens, with their raw log-probabilities.

    Both results are [R, 1 + alternatives]. A negative token skips its row, which then holds anything.
    It defines `Backend.logprobs`.
    """
    alternatives = min(MAX_LOGPROBS, logits.shape[1])
    _, likeliest = jax.vmap(lambda row: best(row, alternatives))(logits)
    listed = jnp.column_stack([tokens, likeliest])
    return listed, jnp.take_along_axis(jax.nn.log_softmax(logits), listed, 1)


def best(logits: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """Computes `lax.top_k`, which may sort all that it is given, on only the blocks with the largest maxima."""
    blocks = jnp.pad(logits, (0, -len(logits) % _BLOCK), constant_values=-jnp.inf).reshape(-1, _BLOCK)
    chosen = jnp.sort(jax.lax.top_k(blocks.max(axis=1), min(count, len(blocks)))[1])
    values, indices = jax.lax.top_k(blocks[chosen].ravel(), count)
    return values, chosen[indices // _BLOCK] * _BLOCK + indices % _BLOCK


def _sample_row(raw: Array, row: Array, mask: Array, state: SamplerState, short: bool) -> jax.Array:
    slot, position, reach = row
    words = jnp.asarray(state.settings)[slot]
    *scalars, _ = SETTINGS.names or ()
    settings = {name: words[index].view(SETTINGS[name]) for index, name in enumerate(scalars)}
    chain = words[len(scalars) :]
    ages = jnp.arange(SHORT_WINDOW if short else state.history.shape[1])
    recent = jnp.asarray(state.history)[slot, jnp.maximum(position - 1 - ages, 0)]
    breakers = _unpack_bits(state.breakers[slot], len(raw))
    context = SamplingContext(settings, position, recent, reach, breakers)
    allowed = jnp.where(_unpack_bits(mask, len(raw)), raw + state.biases[slot], -jnp.inf)

    run_chain = _short_chain if short else _any_chain
    logits, tokens = run_chain(allowed, chain, context)
    noisy = logits - logits.max() - jnp.log(-jnp.log(context.uniform(tokens)))
    token = jnp.where(allowed.max() > -jnp.inf, tokens[noisy.argmax()], NONE_ALLOWED)
    return jnp.where(jnp.isfinite(raw).all(), token, NOT_FINITE).astype(jnp.int32)


def _any_chain(logits: jax.Array, chain: jax.Array, context: SamplingContext) -> tuple[jax.Array, jax.Array]:
    def run(index: jax.Array, logits: jax.Array) -> jax.Array:
        return jax.lax.switch(chain[index], [_PROCESSORS[name] for name in SAMPLERS], logits, context)

    return jax.lax.fori_loop(0, context.settings["chain_length"], run, logits), jnp.arange(len(logits))


def _short_chain(logits: jax.Array, chain: jax.Array, context: SamplingContext) -> tuple[jax.Array, jax.Array]:
    def run(name: str, logits: jax.Array) -> jax.Array:
        is_used = (chain == SAMPLERS.index(name)).any()
        return jnp.where(is_used, _SHORT_CHAIN[name](logits, context), logits)

    penalties, *others = _SHORT_CHAIN
    ranked, tokens = best(run(penalties, logits), min(SHORTLIST, len(logits)))
    for name in others:
        ranked = run(name, ranked)
    return ranked, tokens


def _unpack_bits(words: Array, size: int) -> jax.Array:
    return (jnp.asarray(words)[:, None] >> jnp.arange(32, dtype=jnp.int32) & 1).ravel()[:size] > 0
