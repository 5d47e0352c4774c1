"""The executor: it runs the scheduler's batches on the devices. It reads sequences, and never changes them.

Dispatching does not wait for the device. `read` does.
"""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jinfer.devices.devices import DeviceGroup
from jinfer.executor.encoder import VisionEncoder
from jinfer.executor.encoder_cache import EncoderCache
from jinfer.executor.inputs import Mask, SequenceView
from jinfer.executor.mesh import DeviceMesh, JoinedStorage
from jinfer.executor.model_runner import ModelOutput, ModelRunner, StepTrace, known_chunk, unread_chunk
from jinfer.executor.outputs import Logprob, NotFiniteError, SampledTokens, SampleFailure
from jinfer.executor.sampler import Sampler, SamplerOutput
from jinfer.executor.speculative.costs import StepCostModel
from jinfer.executor.speculative.manager import Draft, DraftManager
from jinfer.executor.verifier import REJECTED, SKIPPED_ROW, SampleRow
from jinfer.models.model import Model
from jinfer.ops.batch import Chunk
from jinfer.ops.sample import NONE_ALLOWED, NOT_FINITE
from jinfer.ops.token_buffer import UNREAD
from jinfer.planner.plan import LOGIT_ROWS, Plan

Drafts = dict[SequenceView, Draft]
Work = Sequence[tuple[SequenceView, int, int]]  # each sequence, with the start and end of its tokens, drafts included

_FAILURES = {NOT_FINITE: SampleFailure.NOT_FINITE, NONE_ALLOWED: SampleFailure.NONE_ALLOWED}


class PrefillCheck(NamedTuple):
    """Checks the chunks from which nothing is sampled, since they are cached before any logits can show a fault.

    A value that is not finite spreads to its chunk's last row, so only that row is checked.
    """

    chunks: Work
    read_faults: Callable[[], np.ndarray]


class ForwardOutput(NamedTuple):
    """A forward pass that has been dispatched. `Executor.sample` must follow."""

    model: ModelOutput
    drafts: Drafts
    sample_rows: dict[SequenceView, int]  # how many rows of `logits` each sequence has, in their order
    logits: jax.Array | None
    check: PrefillCheck | None

    def is_computing(self) -> bool:
        """Whether the logits are known to be unfinished. It does not wait."""
        return isinstance(self.logits, jax.Array) and not self.logits.is_ready()  # type: ignore[attr-defined]

    def copy_logits(self, sequence: SequenceView) -> np.ndarray:
        """Waits for a sequence's first row of logits, and returns a copy in host memory."""
        index = list(self.sample_rows).index(sequence)
        row = sum(list(self.sample_rows.values())[:index])
        return np.array(np.asarray(self.logits)[row])


class BatchOutput(NamedTuple):
    """The results of a batch, which the devices may still be computing. It keeps only what `Executor.read` needs."""

    hidden: jax.Array
    trace: StepTrace
    drafts: Drafts
    sample_rows: dict[SequenceView, int]
    sampled: SamplerOutput | None
    check: PrefillCheck | None


class Executor:
    """Owns the model's runner, the sampler, the drafters and the encoded images."""

    def __init__(
        self,
        model: Model,
        plan: Plan,
        meshes: Mapping[DeviceGroup, DeviceMesh],
        costs: StepCostModel,
        encoder: VisionEncoder | None = None,
    ) -> None:
        shapes = {group: plan.cache_shapes(group) for group in plan.device_map.groups}
        self.runner = ModelRunner(model.params, plan.device_map, shapes, meshes, plan, is_target=True)
        self.sampler = Sampler(model, plan, meshes[plan.device_map.head])
        self.end_ids = model.tokenizer.end_ids
        self._min_rows = plan.decoding_rows[0]
        self.draft_manager = None
        if plan.speculates:
            self.draft_manager = DraftManager(model, plan, meshes, self.runner, self.sampler, costs)
        self.encoder_cache = EncoderCache(encoder.encode, plan.step_tokens, plan.encoded_rows) if encoder else None
        self._model_drafters = self.draft_manager.model_drafters if self.draft_manager else []
        kv_caches = list(self.runner.kv_caches)
        states = list(self.runner.states)
        for drafter in self._model_drafters:
            kv_caches += drafter.kv_caches
            states += drafter.states
        self.page_storage = JoinedStorage(kv_caches)
        self.state_storage = JoinedStorage(states)

    def start(self, sequence: SequenceView) -> None:
        """Prepares the sampler and the drafters for a sequence that has just been given its slot."""
        spared = sequence.breakers.spared if sequence.breakers else np.zeros(0, int)
        self.sampler.start(sequence.slot, sequence.sampling, sequence.tokens, spared)
        if self.draft_manager:
            self.draft_manager.start(sequence)

    def awaiting_images(self, sequences: Sequence[SequenceView]) -> Collection[SequenceView]:
        """Returns the sequences whose next chunk has an image that is not yet encoded."""
        return self.encoder_cache.missing(sequences) if self.encoder_cache else ()

    def encode_images(self, sequences: Sequence[SequenceView], seconds: float) -> None:
        """Encodes the images that these sequences await, for about so long."""
        if self.encoder_cache:
            self.encoder_cache.encode(sequences, seconds)

    def drafter_needs_tokens(self, sequences: Sequence[SequenceView]) -> bool:
        """Whether it pays to read the batches in flight now, for a drafter that works on the host's tokens."""
        return self.draft_manager is not None and self.draft_manager.needs_tokens(sequences)

    def propose(self, sequences: Sequence[SequenceView]) -> Drafts:
        """Chooses a drafter and a length for those sequences of a decoding step for which a draft pays."""
        return self.draft_manager.propose(sequences) if self.draft_manager else {}

    def draft(self, proposed: Drafts) -> Drafts:
        """Runs the draft models for proposals that have their pages, and returns the drafts to verify."""
        return self.draft_manager.draft(proposed) if self.draft_manager else {}

    def forward(self, work: Work, drafts: Drafts, is_decoding: bool) -> ForwardOutput:
        """Dispatches the model on a batch, and the LM head on the rows from which tokens will be sampled."""
        chunks = []
        sample_rows: dict[SequenceView, int] = {}
        logit_rows: list[int] = []
        unsampled = []
        last_rows = []  # of the unsampled chunks
        next_row = 0
        for sequence, start, end in work:
            chunks.append(self._chunk(sequence, start, end, drafts.get(sequence)))
            next_row += end - start
            count = end + 1 - sequence.length
            if count > 0 and end < sequence.max_length:
                sample_rows[sequence] = count
                logit_rows += range(next_row - count, next_row)
            else:
                unsampled.append((sequence, start, end))
                last_rows.append(next_row - 1)
        has_unread = any(chunk.tokens[0] == UNREAD for chunk in chunks)
        output = self.runner.forward(chunks, self.sampler.token_buffer if has_unread else None, is_decoding)
        check = None
        if unsampled and not is_decoding:
            check = PrefillCheck(unsampled, self.runner.find_faults(output, last_rows))
        logits = self.runner.logits(output.hidden, logit_rows) if logit_rows else None
        return ForwardOutput(output, drafts, sample_rows, logits, check)

    def sample(self, forward: ForwardOutput, masks: Mapping[SequenceView, list[Mask]]) -> BatchOutput:
        """Dispatches the sampler, which also verifies drafts. Then the recurrent state and the drafters advance.

        A sequence's `masks` are for its rows in turn. If they stop short, the rest of its rows are skipped.
        """
        sampled = None
        if forward.logits is not None:
            sampled = self._sample(forward.logits, forward.sample_rows, forward.drafts, masks)
        if forward.drafts:
            self.runner.commit(forward.model, self.sampler.token_buffer)
        for drafter in self._model_drafters:
            drafter.extend(forward.model, self.sampler.token_buffer)
        hidden = forward.model.hidden
        return BatchOutput(hidden, self.runner.trace, forward.drafts, forward.sample_rows, sampled, forward.check)

    def sample_copied(self, sequence: SequenceView, logits: np.ndarray, mask: Mask) -> SampledTokens:
        """Samples a token from the result of `ForwardOutput.copy_logits`, and waits for it."""
        padded = np.zeros((self._min_rows, len(logits)), logits.dtype)
        padded[0] = logits
        return _accepted_tokens(self.sampler.sample(padded, _sample_rows(sequence, None), [mask]).read())

    def read(self, output: BatchOutput) -> dict[SequenceView, SampledTokens]:
        """Waits for a batch, and returns the tokens of those sequences that were sampled and still run."""
        if output.sampled is None:
            output.hidden.block_until_ready()  # or batches would pile up on the device, where they cannot be cancelled
        if output.check:
            _check_prefill(output.check)
        rows = iter(output.sampled.read() if output.sampled else [])
        results = {}
        for sequence, count in output.sample_rows.items():
            samples = list(itertools.islice(rows, count))
            first_token, _ = samples[0]
            if sequence.is_running and first_token != REJECTED:
                results[sequence] = _accepted_tokens(samples)
                if sequence in output.drafts:
                    output.drafts[sequence].drafter.record_acceptance(sequence, count - 1, results[sequence].accepted)
        return results

    def prompt_logits(self, output: BatchOutput, positions: range, row_offset: int) -> Iterator[np.ndarray]:
        """Yields the logits at some positions, a few rows at a time. A position plus `row_offset` is its batch row."""
        for first in range(0, len(positions), LOGIT_ROWS):
            part = positions[first : first + LOGIT_ROWS]
            rows = [position + row_offset for position in part]
            logits = np.asarray(self.runner.logits(output.hidden, rows))[: len(rows)]
            is_finite = np.isfinite(logits).all(axis=1)
            if not is_finite.all():
                raise NotFiniteError(f"the logits at position {part[is_finite.argmin()]} are not finite")
            yield logits

    def record_time(self, sequences: int, drafts: Drafts, seconds: float) -> None:
        """Learns from a decoding step's time what drafts cost."""
        if self.draft_manager:
            self.draft_manager.record_time(sequences, drafts.values(), seconds)

    def sync_drafters(self, sequence: SequenceView) -> None:
        """Brings the drafters' KV cache and state up to the sequence's computed tokens, before those are cached."""
        for drafter in self._model_drafters:
            drafter.sync(sequence, sequence.computed)

    def cache_arrays(self) -> list[jax.Array]:
        """Returns this host's arrays of the KV cache and of the recurrent state."""
        parts = [*self.page_storage.parts, *self.state_storage.parts]
        return [array for part in parts for array in part.arrays if isinstance(array, jax.Array)]

    def wait(self) -> None:
        """Waits for the programs whose results nobody reads, such as the last commit."""
        jax.block_until_ready(self.cache_arrays())

    def _chunk(self, sequence: SequenceView, start: int, end: int, draft: Draft | None) -> Chunk:
        """Returns a sequence's part of the batch. With a draft it is tentative: the recurrent state stays put."""
        draft_tokens = draft.tokens if draft else []
        tokens = sequence.tokens[start : end - len(draft_tokens)]
        if not tokens or UNREAD in draft_tokens:
            return unread_chunk(sequence, end - start, tentative=draft is not None)
        chunk = known_chunk(sequence, tokens + draft_tokens, start, tentative=draft is not None)
        if self.encoder_cache:
            return chunk._replace(images=self.encoder_cache.embeddings(sequence, start, start + len(tokens)))
        return chunk

    def _sample(
        self,
        logits: jax.Array,
        sample_rows: Mapping[SequenceView, int],
        drafts: Drafts,
        masks: Mapping[SequenceView, list[Mask]],
    ) -> SamplerOutput:
        rows: list[SampleRow] = []
        row_masks: list[Mask] = []
        for sequence, count in sample_rows.items():
            own_masks: list[Mask] = []
            if sequence.is_running:
                own_masks = masks.get(sequence, [None] * count)[:count]
                rows += _sample_rows(sequence, drafts.get(sequence))[: len(own_masks)]
            skipped = count - len(own_masks)
            rows += [SKIPPED_ROW] * skipped
            row_masks += own_masks + [None] * skipped
        return self.sampler.sample(logits, rows, row_masks)


def _sample_rows(sequence: SequenceView, draft: Draft | None) -> list[SampleRow]:
    """Describes a sequence's rows to the sampler: one after its last token, and one after each draft token."""
    tokens: list[int] = []
    if draft:
        tokens = draft.read() if sequence.needs_readback else draft.tokens
    reaches = sequence.breakers.reaches(tokens) if sequence.breakers else [0] * (1 + len(tokens))
    return [SampleRow(sequence.slot, depth, reaches[depth], token) for depth, token in enumerate([UNREAD, *tokens])]


def _accepted_tokens(samples: list[tuple[int, Logprob | None]]) -> SampledTokens:
    """Interprets the verifier's results for the rows of one sequence."""
    tokens = [sample for sample in samples if sample[0] != REJECTED]
    accepted = len(tokens) - 1
    failure = _FAILURES.get(tokens[-1][0])
    if failure:
        tokens.pop()
    return SampledTokens(tokens, len(samples) - 1, accepted, failure)


def _check_prefill(check: PrefillCheck) -> None:
    for (sequence, _, end), is_faulty in zip(check.chunks, check.read_faults(), strict=True):
        if is_faulty and sequence.is_running:
            raise NotFiniteError(f"the hidden state at position {end - 1} is not finite")
