"""The sampler's programs, and its state on the device: one slot for each running sequence."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import numpy as np

from jinfer.engine.request import Logprob
from jinfer.models.model import Model
from jinfer.ops.sample import SETTINGS, Slots, sample
from jinfer.options import EngineOptions, Sampling


def _install(slots: Slots, slot: jax.Array, new: Slots) -> Slots:
    return jax.tree.map(lambda rows, row: rows.at[slot].set(row), slots, new)


class Sampler:
    def __init__(self, model: Model, options: EngineOptions) -> None:
        self._end_ids = list(model.tokenizer.end_ids)
        self._vocab_size, self._context, count = model.config.vocab_size, options.ctx_size, options.parallel
        blank = self._slot_for(Sampling(seed=0), [])
        self._slots = jax.tree.map(lambda row: jax.numpy.array(np.stack([row] * count)), blank)
        self._logprobs: list[int | None] = [None] * count

        def draw(logits: jax.Array, draws: jax.Array, slots: Slots) -> tuple[object, Slots]:
            samples, history = sample(logits, draws, slots, model.backend)
            return samples, slots.replace(history=history)

        logits = jax.ShapeDtypeStruct((count, self._vocab_size), np.float32)
        donating = functools.partial(jax.jit, donate_argnames="slots")
        self._draw = donating(draw).lower(logits, np.zeros((count, 2), np.int32), self._slots).compile()
        self._install = donating(_install).lower(self._slots, np.int32(0), blank).compile()

    def start(self, slot: int, sampling: Sampling, tokens: Sequence[int]) -> None:
        """Gives a slot to a sequence that has these tokens so far."""
        self._slots = jax.block_until_ready(
            self._install(self._slots, np.int32(slot), self._slot_for(sampling, tokens))
        )
        self._logprobs[slot] = sampling.logprobs

    def draw(self, logits: jax.Array, draws: Sequence[tuple[int, int]]) -> list[tuple[int, Logprob | None]]:
        """One token for each (slot, position), from the leading rows of `logits`; -1 where none can be drawn."""
        padded = np.full((len(logits), 2), -1, np.int32)
        padded[: len(draws)] = draws
        samples, self._slots = self._draw(logits, padded, self._slots)
        tokens = np.asarray(samples.tokens)
        results = []
        for row, (slot, _) in enumerate(draws):
            logprob = None
            if (count := self._logprobs[slot]) is not None:
                values = np.asarray(samples.logprobs)[row, : 1 + count].tolist()
                drawn, *top = zip(tokens[row, : 1 + count].tolist(), values, strict=True)
                logprob = Logprob(*drawn, tuple(top))
            results.append((int(tokens[row, 0]), logprob))
        return results

    def _slot_for(self, sampling: Sampling, tokens: Sequence[int]) -> Slots:
        fields = {field.name: getattr(sampling, field.name) for field in dataclasses.fields(sampling)}
        fields["logprobs"] = -1 if sampling.logprobs is None else sampling.logprobs
        fields["seed_high"], fields["seed_low"] = divmod(sampling.seed, 1 << 32)
        settings = np.array([tuple(fields[name] for name in SETTINGS.names or ())], SETTINGS).view(np.int32)
        biases, history = np.zeros(self._vocab_size, np.float32), np.zeros(self._context, np.int32)
        for token, bias in sampling.logit_bias:
            biases[token] += bias
        if sampling.ignore_eos:
            biases[self._end_ids] = -np.inf
        history[: len(tokens)] = tokens
        return Slots(settings, biases, history)
