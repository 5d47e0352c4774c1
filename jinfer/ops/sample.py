"""Drawing tokens, in llama-server's order: logit bias, penalties, top-k, top-p, min-p, temperature.

The draw takes the largest of logit / temperature + Gumbel noise. The noise is a hash of the seed, the position and
the token, so a draw depends on nothing else.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jinfer.ops.backend import Backend
from jinfer.ops.batch import Array
from jinfer.options.sampling import MAX_LOGPROBS

# One sequence's settings, as the words of `Settings` in sample.h.
SETTINGS = np.dtype(
    [(name, "f4") for name in ("repeat_penalty", "presence_penalty", "frequency_penalty", "top_p", "min_p")]
    + [("temperature", "f4"), ("repeat_last_n", "i4"), ("top_k", "i4"), ("logprobs", "i4")]
    + [("seed_low", "u4"), ("seed_high", "u4")]
)


class Slots(struct.PyTreeNode):
    """What the sampler knows of each running sequence."""

    settings: Array  # int32 [S, len(SETTINGS)]
    biases: Array  # float32 [S, V]
    history: Array  # int32 [S, context]


class Samples(NamedTuple):
    """Column 0 is the drawn token, or -1 if the logits are not finite or all tokens are banned.

    Where a slot's `logprobs` is n >= 0, the next n columns are the likeliest tokens, and the log-probabilities of
    these n + 1 columns are those of the raw logits. The rest holds anything.
    """

    tokens: jax.Array  # int32 [R, 1 + alternatives]
    logprobs: jax.Array  # float32 [R, 1 + alternatives]


def sample(logits: jax.Array, draws: Array, slots: Slots, backend: Backend) -> tuple[Samples, jax.Array]:
    """logits [R, V]; draws [R, 2] holds each row's slot and the position to fill, then -1 for the unused rows.

    Gives the samples, and the history with them in it.
    """
    alternatives = min(MAX_LOGPROBS, logits.shape[1])
    if backend.native:
        history, tokens, logprobs = backend.kernel("sample")(
            [slots.history, logits, draws, slots.settings, slots.biases],
            [jax.ShapeDtypeStruct((len(logits), 1 + alternatives), dtype) for dtype in (jnp.int32, jnp.float32)],
            integers=[alternatives],
            updated=1,
        )
        return Samples(tokens, logprobs), history

    slots, (slot, position) = jax.tree.map(jnp.asarray, slots), draws.T
    drawn = jax.vmap(_draw)(logits, position, jax.tree.map(lambda array: array[slot], slots))
    tokens = jnp.column_stack([drawn, jax.lax.top_k(logits, alternatives)[1]])
    history = jnp.asarray(slots.history).at[slot, position].set(drawn, mode="drop", wrap_negative_indices=False)
    return Samples(tokens, jnp.take_along_axis(jax.nn.log_softmax(logits), tokens, 1)), history


def _draw(raw: jax.Array, position: jax.Array, slot: Slots) -> jax.Array:
    setting = {name: jnp.asarray(slot.settings[i]).view(SETTINGS[name]) for i, name in enumerate(SETTINGS.names or ())}
    logits = raw + slot.biases

    age = position - jnp.arange(len(slot.history))
    recent = (age > 0) & ((age <= setting["repeat_last_n"]) | (setting["repeat_last_n"] < 0))
    uses = jnp.zeros_like(raw).at[slot.history].add(recent)
    penalised = jnp.where(logits > 0, logits / setting["repeat_penalty"], logits * setting["repeat_penalty"])
    logits = jnp.where(
        uses > 0, penalised - (setting["presence_penalty"] + uses * setting["frequency_penalty"]), logits
    )

    order = jnp.argsort(-logits, stable=True)
    ranked, rank = logits[order] - logits.max(), jnp.arange(len(raw))
    kept = (rank < setting["top_k"]) | (setting["top_k"] <= 0)
    shares = jax.nn.softmax(ranked, where=kept)
    kept &= (jnp.cumsum(shares) - shares < setting["top_p"]) | (setting["top_p"] >= 1) | (rank == 0)
    kept &= ranked >= jnp.log(setting["min_p"])

    noisy = ranked / setting["temperature"] + _gumbel(setting["seed_low"], setting["seed_high"], position, order)
    token = order[jnp.where(setting["temperature"] > 0, jnp.where(kept, noisy, -jnp.inf).argmax(), 0)]
    return jnp.where(jnp.isfinite(raw).all() & jnp.isfinite(logits.max()), token, -1)


def _gumbel(seed_low: jax.Array, seed_high: jax.Array, position: jax.Array, tokens: jax.Array) -> jax.Array:
    def mix(x: jax.Array) -> jax.Array:  # the finalizer of MurmurHash3
        x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
        x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
        return x ^ x >> 16

    golden = np.uint32(0x9E3779B9)
    key = mix(mix(mix(seed_low + golden) + seed_high) + position.astype(jnp.uint32))
    bits = mix(mix(key + tokens.astype(jnp.uint32) * golden) ^ mix(key + seed_low))
    return -jnp.log(-jnp.log(((bits >> 9).astype(jnp.float32) + 0.5) * 2.0**-23))
