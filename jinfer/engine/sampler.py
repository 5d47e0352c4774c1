"""The sampler's programs, and its state on the device: one slot for each running sequence."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from jinfer.engine.request import Logprob
from jinfer.models.model import Model
from jinfer.ops.batch import Array
from jinfer.ops.buffers import reserve
from jinfer.ops.sample import Slots, is_short, logprobs, sample, settings_of
from jinfer.ops.storage import DeviceStorage
from jinfer.options.sampling import Sampling
from jinfer.placement.plan import Plan


class Draw(NamedTuple):
    slot: int
    position: int
    reach: int = 0  # the longest run that DRY counts
    mask: np.ndarray | None = None


@dataclass
class Drawn:
    """Tokens that the device may still be drawing."""

    rows: list[tuple[bool, int | None]]  # each one's program, and the alternatives that it wants
    tokens: dict[bool, jax.Array]  # by program
    alternatives: Sequence[jax.Array]

    def read(self) -> list[tuple[int, Logprob | None]]:
        """Waits for them. A negative token is the reason why none could be drawn."""
        tokens = {short: np.asarray(array).tolist() for short, array in self.tokens.items()}
        return [(tokens[short][row], self._logprob(row, count)) for row, (short, count) in enumerate(self.rows)]

    def _logprob(self, row: int, count: int | None) -> Logprob | None:
        if count is None:
            return None
        drawn, *top = zip(*(np.asarray(array)[row, : 1 + count].tolist() for array in self.alternatives), strict=True)
        return Logprob(drawn[0], drawn[1], tuple(top))


class Sampler:
    """A sequence's own settings choose its program, so its draws do not depend on the other rows."""

    def __init__(self, model: Model, plan: Plan) -> None:
        self._end_ids, self._lag, backend = list(model.tokenizer.end_ids), plan.lag, model.backend
        self._vocab_size, self._context, count = model.config.vocab_size, plan.context, plan.parallel
        rows = self._slot_for(Sampling(seed=0), [], np.zeros(0, int))
        shapes = [jax.ShapeDtypeStruct((count, *row.shape), row.dtype) for row in rows]
        self._slots = DeviceStorage(jax.jit(functools.partial(reserve, shapes, backend))(), backend)
        self._wants: list[tuple[bool, int | None]] = [(False, None)] * count
        self._no_masks = jax.device_put(np.full(shapes[2].shape, -1, np.int32))

        @functools.partial(jax.jit, donate_argnames="history", static_argnames="short")
        def draw(logits: jax.Array, draws: Array, masks: Array, others: Any, history: Array, short: bool) -> Any:
            return sample(logits, draws, masks, Slots(others[0], others[1], others[2], history), backend, short)

        logits, draws = jax.ShapeDtypeStruct((count, self._vocab_size), np.float32), self._table([], [])
        self._programs = {
            short: draw.lower(logits, draws, self._no_masks, self._slots.arrays[:-1], self.history, short).compile()
            for short in {False, not backend.native}
        }
        alternatives = jax.jit(functools.partial(logprobs, backend=backend))
        self._alternatives = alternatives.lower(logits, draws, self.history).compile()

    @property
    def history(self) -> jax.Array:
        """[slots, context]: each sequence's tokens, with those that are still being drawn."""
        return self._slots.arrays[-1]

    def start(self, slot: int, sampling: Sampling, tokens: Sequence[int], breakers: np.ndarray) -> None:
        """Gives a slot to a sequence that has these tokens so far. DRY spares the `breakers`."""
        self._slots.write(slot, self._slot_for(sampling, tokens, breakers))
        self._wants[slot] = True in self._programs and is_short(sampling), sampling.logprobs

    def draw(self, logits: jax.Array, draws: Sequence[Draw]) -> Drawn:
        """Starts on one token for each of the leading rows of `logits`."""
        rows, masks, slots = [self._wants[draw.slot] for draw in draws], self._masks(draws), self._slots.arrays
        drawn = Drawn(rows, {}, ())
        for short in {short for short, _ in rows}:
            table = self._table(draws, [program == short for program, _ in rows])
            drawn.tokens[short], slots[-1] = self._programs[short](logits, table, masks, slots[:-1], slots[-1])
        if any(wanted := [count is not None for _, count in rows]):
            drawn.alternatives = self._alternatives(logits, self._table(draws, wanted), self.history)
        if self._lag:
            for array in (*drawn.tokens.values(), *drawn.alternatives):
                array.copy_to_host_async()
        return drawn

    def _table(self, draws: Sequence[Draw], chosen: Sequence[bool]) -> np.ndarray:
        rows = [draw[:3] if wanted else (-1, 0, 0) for draw, wanted in zip(draws, chosen, strict=True)]
        return np.array(rows + [(-1, 0, 0)] * (len(self._wants) - len(rows)), np.int32)

    def _masks(self, draws: Sequence[Draw]) -> Array:
        if all(draw.mask is None for draw in draws):
            return self._no_masks
        masks = np.full(self._no_masks.shape, -1, np.int32)
        for row, draw in zip(masks, draws, strict=False):
            if draw.mask is not None:
                row[: len(draw.mask)], row[len(draw.mask) :] = draw.mask[: len(row)], 0
        return masks

    def _slot_for(self, sampling: Sampling, tokens: Sequence[int], breakers: np.ndarray) -> list[np.ndarray]:
        """One row of each field of `Slots`."""
        biases, history = np.zeros(self._vocab_size, np.float32), np.zeros(self._context, np.int32)
        for token, bias in sampling.logit_bias:
            biases[token] += bias
        if sampling.ignore_eos:
            biases[self._end_ids] = -np.inf
        history[: len(tokens)] = tokens
        spared = np.zeros(-(-self._vocab_size // 32) * 32, bool)
        spared[breakers[breakers < self._vocab_size]] = True
        return [settings_of(sampling), biases, np.packbits(spared, bitorder="little").view(np.int32), history]
