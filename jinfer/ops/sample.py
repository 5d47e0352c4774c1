"""Drawing tokens: the logit bias and a mask, then llama-server's chain of samplers, then one draw.

The draw takes the largest of logit + Gumbel noise. The noise is a hash of the seed, the position and the token, so a
draw depends on nothing else.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jinfer.ops import logits_processors
from jinfer.ops.backend import Backend
from jinfer.ops.batch import Array
from jinfer.ops.logits_processors import SamplingContext, by_rank
from jinfer.options.sampling import MAX_LOGPROBS, SAMPLERS, Sampling

NOT_FINITE, NONE_ALLOWED = -1, -2  # in place of a token
SHORTLIST, SHORT_WINDOW = 128, 256
_BLOCK = 32

# One sequence's settings, as the words of `Settings` in sample.h.
_REALS = (
    *("repeat_penalty", "presence_penalty", "frequency_penalty", "dry_multiplier", "dry_base", "top_n_sigma"),
    *("typical_p", "top_p", "min_p", "xtc_probability", "xtc_threshold"),
    *("temperature", "dynatemp_range", "dynatemp_exponent"),
)
_WHOLES = "repeat_last_n", "dry_allowed_length", "dry_penalty_last_n", "top_k", "min_keep"
SETTINGS = np.dtype(
    [(name, "f4") for name in _REALS]
    + [(name, "i4") for name in _WHOLES]
    + [("stage_count", "i4"), ("seed_low", "u4"), ("seed_high", "u4"), ("stages", "i4", len(SAMPLERS))]
)

_RANKED = {"top_k": logits_processors.top_k, "top_p": logits_processors.top_p, "min_p": logits_processors.min_p}
_CHAIN = {
    name: by_rank(stage)
    for name, stage in (_RANKED | {"typ_p": logits_processors.typical, "xtc": logits_processors.xtc}).items()
} | {
    "penalties": logits_processors.penalties,
    "dry": logits_processors.dry,
    "top_n_sigma": logits_processors.top_n_sigma,
    "temperature": logits_processors.temperature,
}
_SHORT_CHAIN = ["penalties", *_RANKED, "temperature"]


class SamplerState(struct.PyTreeNode):
    """What the sampler knows of each running sequence. A set of tokens is bit t % 32 of word t // 32."""

    settings: Array  # int32 [S, words of SETTINGS]
    biases: Array  # float32 [S, V]
    breakers: Array  # int32 [S, V / 32]: the tokens that DRY spares
    history: Array  # int32 [S, context]


def settings_of(sampling: Sampling) -> np.ndarray:
    chain = [SAMPLERS.index(name) for name in sampling.chain]
    values = [getattr(sampling, name) for name in _REALS + _WHOLES]
    high, low = divmod(sampling.seed, 1 << 32)
    padded = chain + [-1] * (len(SAMPLERS) - len(chain))
    return np.array([(*values, len(chain), low, high, padded)], SETTINGS).view(np.int32)


def is_short(sampling: Sampling) -> bool:
    """Whether the best SHORTLIST tokens and the last SHORT_WINDOW of the history settle a draw."""
    chain = sampling.chain
    narrow = sampling.top_k <= SHORTLIST if "top_k" in chain else sampling.is_greedy
    recent = "penalties" not in chain or 0 <= sampling.repeat_last_n <= SHORT_WINDOW
    return narrow and recent and chain == [name for name in _SHORT_CHAIN if name in chain]


def sample(
    logits: jax.Array, draws: Array, masks: Array, slots: SamplerState, backend: Backend, short: bool = False
) -> jax.Array:
    """logits [R, V] and the allowed tokens, masks [R, V / 32] -> tokens [R]

    draws [R, 3] holds each row's slot, the position to fill and DRY's reach. A row reads its slot's history before that
    position. A slot of -1 skips the row, whose token is then -1. `short` promises that `is_short` holds for every other
    row. The reference then neither sorts the vocabulary nor branches, which would make an accelerator's host wait.
    """
    if backend.native:
        (tokens,) = backend.kernel("sample")(
            [slots.history, logits, draws, masks, slots.settings, slots.biases, slots.breakers],
            [jax.ShapeDtypeStruct((len(logits),), jnp.int32)],
        )
        return tokens

    slots = jax.tree.map(jnp.asarray, slots)
    draw, rows = functools.partial(_draw, slots=slots, short=short), (logits, draws, masks)
    if short:
        return jnp.where(draws[:, 0] < 0, -1, jax.vmap(draw)(*rows))
    return jax.lax.map(lambda row: jax.lax.cond(row[1][0] < 0, lambda *_: jnp.int32(-1), draw, *row), rows)


def logprobs(logits: jax.Array, tokens: Array, backend: Backend) -> tuple[jax.Array, jax.Array]:
    """Each row's token of `tokens` [R] and then the likeliest, [R, 1 + alternatives], and their raw log-probabilities.

    A negative token skips its row, which then holds anything.
    """
    alternatives = min(MAX_LOGPROBS, logits.shape[1])
    if backend.native:
        shapes = [jax.ShapeDtypeStruct((len(logits), 1 + alternatives), dtype) for dtype in (jnp.int32, jnp.float32)]
        listed, values = backend.kernel("logprobs")([logits, tokens], shapes, integers=[alternatives])
        return listed, values
    listed = jnp.column_stack([tokens, jax.vmap(lambda row: best(row, alternatives)[1])(logits)])
    return listed, jnp.take_along_axis(jax.nn.log_softmax(logits), listed, 1)


def _draw(raw: Array, draw: Array, mask: Array, slots: SamplerState, short: bool) -> jax.Array:
    slot, position, reach = draw
    words = jnp.asarray(slots.settings)[slot]
    settings = {name: words[i].view(SETTINGS[name]) for i, name in enumerate((SETTINGS.names or ())[:-1])}
    chain, ages = words[-len(SAMPLERS) :], jnp.arange(SHORT_WINDOW if short else slots.history.shape[1])
    recent = jnp.asarray(slots.history)[slot, jnp.maximum(position - 1 - ages, 0)]
    past = SamplingContext(settings, position, recent, reach, _members(jnp.asarray(slots.breakers)[slot], len(raw)))
    allowed = jnp.where(_members(mask, len(raw)), raw + jnp.asarray(slots.biases)[slot], -jnp.inf)

    logits, tokens = (_short_chain if short else _any_chain)(allowed, chain, past)
    token = tokens[(logits - logits.max() - jnp.log(-jnp.log(past.uniform(tokens)))).argmax()]
    token = jnp.where(allowed.max() > -jnp.inf, token, NONE_ALLOWED)
    return jnp.where(jnp.isfinite(raw).all(), token, NOT_FINITE).astype(jnp.int32)


def _any_chain(logits: jax.Array, chain: jax.Array, past: SamplingContext) -> tuple[jax.Array, jax.Array]:
    def run(index: jax.Array, logits: jax.Array) -> jax.Array:
        return jax.lax.switch(chain[index], [_CHAIN[name] for name in SAMPLERS], logits, past)

    return jax.lax.fori_loop(0, past.settings["stage_count"], run, logits), jnp.arange(len(logits))


def _short_chain(logits: jax.Array, chain: jax.Array, past: SamplingContext) -> tuple[jax.Array, jax.Array]:
    def run(name: str, logits: jax.Array) -> jax.Array:
        return jnp.where((chain == SAMPLERS.index(name)).any(), (_CHAIN | _RANKED)[name](logits, past), logits)

    ranked, tokens = best(run("penalties", logits), min(SHORTLIST, len(logits)))
    for name in _SHORT_CHAIN[1:]:
        ranked = run(name, ranked)
    return ranked, tokens


def best(logits: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """`lax.top_k`, which may sort all that it is given, on only the blocks whose maxima are the best."""
    blocks = jnp.pad(logits, (0, -len(logits) % _BLOCK), constant_values=-jnp.inf).reshape(-1, _BLOCK)
    chosen = jnp.sort(jax.lax.top_k(blocks.max(axis=1), min(count, len(blocks)))[1])
    values, places = jax.lax.top_k(blocks[chosen].ravel(), count)
    return values, chosen[places // _BLOCK] * _BLOCK + places % _BLOCK


def _members(words: Array, size: int) -> jax.Array:
    return (jnp.asarray(words)[:, None] >> jnp.arange(32, dtype=jnp.int32) & 1).ravel()[:size] > 0
