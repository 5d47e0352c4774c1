"""The sampler's programs, and its state on the device: one slot for each running sequence."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jinfer.executor.mesh import DeviceMesh
from jinfer.executor.outputs import Logprob
from jinfer.executor.storage import DeviceStorage
from jinfer.executor.verifier import SampleRow, guess, verify
from jinfer.models.model import Model
from jinfer.ops.backend import Backend
from jinfer.ops.batch import Array
from jinfer.ops.op_spec import SAMPLE
from jinfer.ops.sample import SamplerState, is_short, settings_of
from jinfer.ops.token_buffer import DeviceTokenBuffer
from jinfer.options.sampling import Sampling
from jinfer.planner.plan import Plan

Mask = np.ndarray | None

_SKIP = SampleRow(-1)
_TAPE = -len(DeviceTokenBuffer._fields)  # where it starts among the sampler's arrays
_RIVALS = 10  # among which a draft's probability is taken, as llama-server does


@dataclass
class SamplerOutput:
    """Tokens that the device may still be drawing."""

    rows: list[tuple[bool, int | None]]  # each one's program, and the alternatives that it wants
    tokens: dict[bool, jax.Array]  # by program
    alternatives: dict[bool, Sequence[jax.Array]]

    def read(self) -> list[tuple[int, Logprob | None]]:
        """Waits for them. A negative token is REJECTED, or the reason why none could be drawn."""
        tokens = {short: np.asarray(array).tolist() for short, array in self.tokens.items()}
        return [
            (token := tokens[short][row], None if count is None or token < 0 else self._logprob(short, row, count))
            for row, (short, count) in enumerate(self.rows)
        ]

    def _logprob(self, short: bool, row: int, count: int) -> Logprob:
        columns = (np.asarray(array)[row, : 1 + count].tolist() for array in self.alternatives[short])
        drawn, *top = zip(*columns, strict=True)
        return Logprob(drawn[0], drawn[1], tuple(top))


class Sampler:
    """A sequence's own settings choose its program, so its draws do not depend on the other rows."""

    def __init__(self, model: Model, plan: Plan, mesh: DeviceMesh) -> None:
        self._end_ids, self._lag, backend = list(model.tokenizer.end_ids), plan.lag, mesh.backend
        self._suppressed_ids = model.tokenizer.suppressed_ids
        self._vocab_size, self._context, count = model.config.vocab_size, plan.context, plan.parallel
        rows = self._slot_for(Sampling(seed=0), [], np.zeros(0, int))
        shapes = [jax.ShapeDtypeStruct((count, *row.shape), row.dtype) for row in rows]
        self._slots, self._has_short = DeviceStorage(shapes, mesh, sharded=False), not backend.supports(SAMPLE)
        self._wants: list[tuple[bool, int | None]] = [(False, None)] * count
        self._no_masks = {width: mesh.put(np.full((width, len(rows[2])), -1, np.int32)) for width in plan.decoding_rows}

        def compile(logic: Callable[..., Any], width: int, short: bool) -> Any:
            inputs = _table([], width), self._no_masks[width], shapes[:_TAPE], self.tape
            return mesh.compile(
                functools.partial(_draw, logic, backend, short), logits_of[width], *inputs, donate=(4,)
            ).run

        logits_of = {width: jax.ShapeDtypeStruct((width, self._vocab_size), np.float32) for width in self._no_masks}
        verifier, alternatives = (
            functools.partial(verify, end_ids=frozenset(self._end_ids)),
            backend.logprobs,
        )
        self._programs = {
            (width, short): compile(verifier, width, short) for width in logits_of for short in {False, self._has_short}
        }
        self._alternatives = {
            width: mesh.compile(alternatives, logits, np.zeros(width, np.int32)).run
            for width, logits in logits_of.items()
        }
        if plan.drafters:
            self._draft = compile(guess, count, self._has_short)

    @property
    def tape(self) -> DeviceTokenBuffer:
        return DeviceTokenBuffer(*self._slots.arrays[_TAPE:])

    def start(self, slot: int, sampling: Sampling, tokens: Sequence[int], breakers: np.ndarray) -> None:
        """Gives a slot to a sequence that has these tokens so far. DRY spares the `breakers`."""
        self._slots.write(slot, self._slot_for(sampling, tokens, breakers))
        self._wants[slot] = self._has_short and is_short(sampling), sampling.logprobs

    def draw(self, logits: jax.Array, draws: Sequence[SampleRow], masks: Sequence[Mask]) -> SamplerOutput:
        """Starts the verifier on the leading rows of `logits`."""
        rows, slots, width = [self._wants[draw.slot] for draw in draws], self._slots.arrays, len(logits)
        drawn, allowed = SamplerOutput(rows, {}, {}), self._masks(masks, width)
        for short in {short for short, _ in rows}:
            table = _table([draw if row[0] == short else _SKIP for draw, row in zip(draws, rows, strict=True)], width)
            program = self._programs[width, short]
            drawn.tokens[short], slots[_TAPE:] = program(logits, table, allowed, slots[:_TAPE], self.tape)
        for short in {short for short, count in rows if count is not None}:
            drawn.alternatives[short] = self._alternatives[width](logits, drawn.tokens[short])
        if self._lag:
            for array in jax.tree.leaves([drawn.tokens, drawn.alternatives]):
                array.copy_to_host_async()
        return drawn

    def guess(self, logits: jax.Array, draws: Sequence[SampleRow]) -> jax.Array:
        """Starts on a draft for each of the leading rows of a drafter's `logits`, and puts them on the tape."""
        slots, width = self._slots.arrays, len(logits)
        drafts: jax.Array
        drafts, slots[_TAPE:] = self._draft(
            logits, _table(draws, width), self._no_masks[width], slots[:_TAPE], self.tape
        )
        return drafts

    def confidence(self, logits: jax.Array, drafts: jax.Array) -> np.ndarray:
        """Waits for the probability of each row's likeliest token."""
        best = np.asarray(self._alternatives[len(logits)](logits, drafts)[1])[:, 1 : 1 + _RIVALS]
        with np.errstate(all="ignore"):  # the padding holds anything
            return np.asarray(1 / np.exp(best - best[:, :1]).sum(axis=1))

    def _masks(self, masks: Sequence[Mask], width: int) -> Array:
        if all(mask is None for mask in masks):
            return self._no_masks[width]
        table = np.full(self._no_masks[width].shape, -1, np.int32)
        for row, mask in zip(table, masks, strict=False):
            if mask is not None:
                row[: len(mask)], row[len(mask) :] = mask[: len(row)], 0
        return table

    def _slot_for(self, sampling: Sampling, tokens: Sequence[int], breakers: np.ndarray) -> list[np.ndarray]:
        """One row of each field of `SamplerState`, which ends with the history, and then of the rest of the tape."""
        biases, history = np.zeros(self._vocab_size, np.float32), np.zeros(self._context, np.int32)
        for token, bias in sampling.logit_bias:
            biases[token] += bias
        biases[self._suppressed_ids] = -np.inf
        if sampling.ignore_eos:
            biases[self._end_ids] = -np.inf
        history[: len(tokens)] = tokens
        spared = np.zeros(-(-self._vocab_size // 32) * 32, bool)
        spared[breakers[breakers < self._vocab_size]] = True
        tape = history, np.array(len(tokens) - 1, np.int32), np.array(False)
        return [settings_of(sampling), biases, np.packbits(spared, bitorder="little").view(np.int32), *tape]


def _draw(
    logic: Callable[..., Any], backend: Backend, short: bool, logits: jax.Array, draws: Array, masks: Array, *slots: Any
) -> Any:
    """`slots` is the first three fields of `SamplerState`, and the tape."""
    (settings, biases, breakers), tape = slots

    def sampling(draws: jax.Array, history: jax.Array) -> jax.Array:
        return backend.sample(logits, draws, masks, SamplerState(settings, biases, breakers, history), short)

    return logic(sampling, draws, tape)


def _table(draws: Sequence[SampleRow], width: int) -> np.ndarray:
    table = np.full((width, len(_SKIP)), _SKIP, np.int32)
    if draws:
        table[: len(draws)] = draws
    return table
