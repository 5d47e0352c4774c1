"""The sampler's programs, and its state on the device, which has a slot for each running sequence."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from jinfer.executor.inputs import Mask
from jinfer.executor.mesh import DeviceMesh, DeviceStorage
from jinfer.executor.outputs import Logprob
from jinfer.executor.verifier import SKIPPED_ROW, SampleRow, sample_drafts, verify
from jinfer.models.model import Model
from jinfer.ops.backend import Backend
from jinfer.ops.batch import Array
from jinfer.ops.op_spec import SAMPLE
from jinfer.ops.sample import SamplerState, is_short, settings_of
from jinfer.ops.token_buffer import DeviceTokenBuffer
from jinfer.options.sampling import Sampling
from jinfer.planner.plan import Plan

_BUFFER_START = -len(DeviceTokenBuffer._fields)  # the token buffer is the last of the sampler's arrays
_CONFIDENCE_TOP_K = 10  # a draft's probability is taken among so many tokens, as in llama-server


class _SlotOptions(NamedTuple):
    short: bool = False  # it uses the program that looks only at the best tokens; see `ops.sample.is_short`
    logprobs: int | None = None  # how many alternatives it wants


@dataclass
class SamplerOutput:
    """Tokens that the device may still be sampling. The dictionaries have an entry for each program that ran."""

    rows: list[_SlotOptions]
    tokens: dict[bool, jax.Array]
    logprobs: dict[bool, Sequence[jax.Array]]

    def read(self) -> list[tuple[int, Logprob | None]]:
        """Waits for each row's token. A negative one is REJECTED, or the reason why none could be sampled."""
        tokens = {short: np.asarray(array).tolist() for short, array in self.tokens.items()}
        results = []
        for row, (short, count) in enumerate(self.rows):
            token = tokens[short][row]
            results.append((token, None if count is None or token < 0 else self._logprob(short, row, count)))
        return results

    def _logprob(self, short: bool, row: int, count: int) -> Logprob:
        ids, values = (np.asarray(array)[row, : 1 + count].tolist() for array in self.logprobs[short])
        return Logprob(ids[0], values[0], top=tuple(zip(ids[1:], values[1:], strict=True)))


class Sampler:
    """Samples tokens on the device. A sequence's own settings choose its program, so other rows cannot change them."""

    def __init__(self, model: Model, plan: Plan, mesh: DeviceMesh) -> None:
        self._mesh = mesh
        self._end_ids = list(model.tokenizer.end_ids)
        self._suppressed_ids = model.tokenizer.suppressed_ids
        self._vocab_size = model.config.vocab_size
        self._mask_words = -(-self._vocab_size // 32)
        self._context = plan.context
        self._lag = plan.lag
        self._has_short = not mesh.backend.supports(SAMPLE)
        slot = self._initial_slot(Sampling(seed=0), [], np.zeros(0, int))
        shapes = [jax.ShapeDtypeStruct((plan.parallel, *array.shape), array.dtype) for array in slot]
        self._state = DeviceStorage(shapes, mesh, sharded=False)
        self._options = [_SlotOptions()] * plan.parallel
        self._no_masks = {width: mesh.put(self._allow_all(width)) for width in plan.decoding_rows}
        self._verify_programs = {}
        self._logprobs_programs = {}
        verifier = functools.partial(verify, end_ids=frozenset(self._end_ids))
        for width in plan.decoding_rows:
            for short in {False, self._has_short}:
                self._verify_programs[width, short] = self._compile(verifier, width, short)
            tokens = np.zeros(width, np.int32)
            self._logprobs_programs[width] = mesh.compile(mesh.backend.logprobs, self._logits_shape(width), tokens).run
        if plan.drafters:
            self._draft_program = self._compile(sample_drafts, plan.parallel, self._has_short)

    @property
    def token_buffer(self) -> DeviceTokenBuffer:
        return DeviceTokenBuffer(*self._state.arrays[_BUFFER_START:])

    def start(self, slot: int, sampling: Sampling, tokens: Sequence[int], breakers: np.ndarray) -> None:
        """Gives a slot to a sequence that has these tokens so far. DRY spares the `breakers`."""
        self._state.write(slot, self._initial_slot(sampling, tokens, breakers))
        self._options[slot] = _SlotOptions(self._has_short and is_short(sampling), sampling.logprobs)

    def sample(self, logits: Array, rows: Sequence[SampleRow], masks: Sequence[Mask]) -> SamplerOutput:
        """Dispatches the verifier on the leading rows of `logits`."""
        width = len(logits)
        options = [self._options[row.slot] for row in rows]
        allowed = self._pack_masks(masks, width)
        output = SamplerOutput(options, {}, {})
        for short in {each.short for each in options}:
            own_rows = [row if each.short == short else SKIPPED_ROW for row, each in zip(rows, options, strict=True)]
            output.tokens[short] = self._run(self._verify_programs[width, short], logits, own_rows, allowed)
        for short in {each.short for each in options if each.logprobs is not None}:
            output.logprobs[short] = self._logprobs_programs[width](logits, output.tokens[short])
        if self._lag:
            for array in jax.tree.leaves([output.tokens, output.logprobs]):
                array.copy_to_host_async()
        return output

    def sample_drafts(self, logits: jax.Array, rows: Sequence[SampleRow]) -> jax.Array:
        """Samples a draft token for each of the leading rows of a drafter's `logits`, into the token buffer."""
        return self._run(self._draft_program, logits, rows, self._no_masks[len(logits)])

    def confidence(self, logits: jax.Array, drafts: jax.Array) -> np.ndarray:
        """Waits for the probability of each row's likeliest token."""
        _, values = self._logprobs_programs[len(logits)](logits, drafts)
        best = np.asarray(values)[:, 1 : 1 + _CONFIDENCE_TOP_K]
        with np.errstate(all="ignore"):  # the padding holds anything
            return np.asarray(1 / np.exp(best - best[:, :1]).sum(axis=1))

    def _compile(self, logic: Callable[..., Any], width: int, short: bool) -> Any:
        function = functools.partial(_sample, logic, self._mesh.backend, short)
        settings = self._state.arrays[:_BUFFER_START]
        inputs = self._logits_shape(width), _pack_rows([], width), self._no_masks[width], settings, self.token_buffer
        return self._mesh.compile(function, *inputs, donate=(4,)).run

    def _run(self, program: Any, logits: Array, rows: Sequence[SampleRow], masks: Array) -> jax.Array:
        arrays = self._state.arrays
        table = _pack_rows(rows, len(logits))
        tokens: jax.Array
        tokens, arrays[_BUFFER_START:] = program(logits, table, masks, arrays[:_BUFFER_START], self.token_buffer)
        return tokens

    def _logits_shape(self, width: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((width, self._vocab_size), np.float32)

    def _allow_all(self, width: int) -> np.ndarray:
        return np.full((width, self._mask_words), -1, np.int32)

    def _pack_masks(self, masks: Sequence[Mask], width: int) -> Array:
        """Returns the masks as one table. The tokens past the end of a short mask are forbidden."""
        if all(mask is None for mask in masks):
            return self._no_masks[width]
        table = self._allow_all(width)
        for row, mask in zip(table, masks, strict=False):
            if mask is not None:
                row[: len(mask)] = mask[: len(row)]
                row[len(mask) :] = 0
        return table

    def _initial_slot(self, sampling: Sampling, tokens: Sequence[int], breakers: np.ndarray) -> list[np.ndarray]:
        """Returns a slot's row of each array: the settings, biases and breakers, and then the token buffer's fields."""
        biases = np.zeros(self._vocab_size, np.float32)
        for token, bias in sampling.logit_bias:
            biases[token] += bias
        biases[self._suppressed_ids] = -np.inf
        if sampling.ignore_eos:
            biases[self._end_ids] = -np.inf
        is_breaker = np.zeros(32 * self._mask_words, bool)
        is_breaker[breakers[breakers < self._vocab_size]] = True
        breaker_bits = np.packbits(is_breaker, bitorder="little").view(np.int32)
        history = np.zeros(self._context, np.int32)
        history[: len(tokens)] = tokens
        cursor = np.array(len(tokens) - 1, np.int32)
        ended = np.array(False)
        return [settings_of(sampling), biases, breaker_bits, history, cursor, ended]


def _sample(
    logic: Callable[..., Any],
    backend: Backend,
    short: bool,
    logits: jax.Array,
    rows: Array,
    masks: Array,
    slots: Sequence[jax.Array],
    token_buffer: DeviceTokenBuffer,
) -> Any:
    """Runs `verify` or `sample_drafts`, which is the `logic`, around the sampling op."""
    settings, biases, breakers = slots

    def sample_at(table: jax.Array, history: jax.Array) -> jax.Array:
        return backend.sample(logits, table, masks, SamplerState(settings, biases, breakers, history), short)

    return logic(sample_at, rows, token_buffer)


def _pack_rows(rows: Sequence[SampleRow], width: int) -> np.ndarray:
    table = np.full((width, len(SKIPPED_ROW)), SKIPPED_ROW, np.int32)
    if rows:
        table[: len(rows)] = rows
    return table
