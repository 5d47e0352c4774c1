"""Drafts with a smaller model of the same vocabulary.

Running it beside every step would cost a tenth of the speed, even with no drafts. So it falls behind, and catches up in
one pass when it is next asked for a draft, or when the sequence is cached. Of an image it sees only the placeholders.
"""

import itertools
from collections.abc import Sequence

import jax

from jinfer.executor.inputs import SequenceView
from jinfer.executor.model_runner import ModelRunner, known_chunk, unread_chunk
from jinfer.executor.speculative.drafter import DraftLengths, ModelDrafter
from jinfer.models.draft.drafters import DraftFile
from jinfer.ops.batch import Chunk
from jinfer.ops.token_buffer import DeviceTokenBuffer
from jinfer.planner.plan import Plan


class DraftModelDrafter(ModelDrafter):
    """Runs a draft model through a `ModelRunner` of its own."""

    def __init__(self, runner: ModelRunner, file: DraftFile, plan: Plan, lengths: DraftLengths) -> None:
        super().__init__(plan.parallel, lengths)
        self.kv_caches = runner.kv_caches
        self.states = runner.states
        self._runner = runner
        self._plan = plan
        self._computed = [0] * plan.parallel  # the tokens of each slot that the draft model has seen
        self._max_token = file.config.vocab_size - 1  # its vocabulary may be shorter than the target's

    def start(self, sequence: SequenceView) -> None:
        super().start(sequence)
        self._computed[sequence.slot] = sequence.computed

    def sync(self, sequence: SequenceView, length: int) -> None:
        while self._computed[sequence.slot] < length:
            end = min(length, self._computed[sequence.slot] + self._plan.step_tokens)
            self._runner.forward([self._take_chunk(sequence, end)], None, decoding=False)

    def start_draft(
        self, sequences: Sequence[SequenceView], lengths: Sequence[int], token_buffer: DeviceTokenBuffer
    ) -> None:
        backlog = sum(len(sequence.tokens) - self._computed[sequence.slot] for sequence in sequences)
        if backlog > self._plan.verifying_rows:
            for sequence in sequences:
                self.sync(sequence, len(sequence.tokens) - 1)

    def logits(self, sequences: Sequence[SequenceView], depth: int, token_buffer: DeviceTokenBuffer) -> jax.Array:
        if depth:
            # Recurrent state stays before the drafts, so a model that has it takes them all again in each pass.
            count = depth if self.states[0].arrays else 1
            chunks = [unread_chunk(sequence, count, depth + 1 - count, tentative=True) for sequence in sequences]
        else:
            chunks = [self._take_chunk(sequence, len(sequence.tokens)) for sequence in sequences]
        output = self._runner.forward(chunks, token_buffer if depth else None, decoding=True)
        ends = itertools.accumulate(len(chunk.tokens) for chunk in chunks)
        return self._runner.logits(output.hidden, [end - 1 for end in ends])

    def _take_chunk(self, sequence: SequenceView, end: int) -> Chunk:
        """Returns the tokens up to `end` that the draft model has not seen, and counts them as seen."""
        start = self._computed[sequence.slot]
        self._computed[sequence.slot] = end
        tokens = [min(token, self._max_token) for token in sequence.tokens[start:end]]
        return known_chunk(sequence, tokens, start)
