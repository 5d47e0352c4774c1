"""The sampler's program, and its state on the device: one slot for each running sequence."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import numpy as np

from jinfer.engine.request import Logprob
from jinfer.engine.storage import DeviceStorage
from jinfer.models.model import Model
from jinfer.ops.buffers import reserve
from jinfer.ops.sample import SETTINGS, Samples, Slots, sample
from jinfer.options.sampling import Sampling
from jinfer.placement.plan import Plan


class Sampler:
    def __init__(self, model: Model, plan: Plan) -> None:
        self._end_ids = list(model.tokenizer.end_ids)
        self._vocab_size, self._context, count = model.config.vocab_size, plan.context, plan.parallel
        shapes = [jax.ShapeDtypeStruct((count, *row.shape), row.dtype) for row in self._slot_for(Sampling(seed=0), [])]
        self._slots = DeviceStorage(jax.jit(functools.partial(reserve, shapes, model.backend))(), model.backend)
        self._logprobs: list[int | None] = [None] * count

        @functools.partial(jax.jit, donate_argnames="slots")
        def draw(logits: jax.Array, draws: jax.Array, slots: list[jax.Array]) -> tuple[Samples, list[jax.Array]]:
            samples, history = sample(logits, draws, Slots(*slots), model.backend)
            return samples, [*slots[:-1], history]

        logits = jax.ShapeDtypeStruct((count, self._vocab_size), np.float32)
        self._draw = draw.lower(logits, np.zeros((count, 2), np.int32), self._slots.arrays).compile()

    def start(self, slot: int, sampling: Sampling, tokens: Sequence[int]) -> None:
        """Gives a slot to a sequence that has these tokens so far."""
        self._slots.write(slot, self._slot_for(sampling, tokens))
        self._logprobs[slot] = sampling.logprobs

    def draw(self, logits: jax.Array, draws: Sequence[tuple[int, int]]) -> list[tuple[int, Logprob | None]]:
        """One token for each (slot, position), from the leading rows of `logits`; -1 where none can be drawn."""
        padded = np.full((len(logits), 2), -1, np.int32)
        padded[: len(draws)] = draws
        samples, self._slots.arrays = self._draw(logits, padded, self._slots.arrays)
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

    def _slot_for(self, sampling: Sampling, tokens: Sequence[int]) -> list[np.ndarray]:
        """One row of each field of `Slots`."""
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
        return [settings, biases, history]
