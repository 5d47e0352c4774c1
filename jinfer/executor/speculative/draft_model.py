"""Drafts with a smaller model of the same vocabulary.

To run it beside every step would cost a tenth of the speed even with no drafts. So it falls behind, and catches up in
one pass when it is next asked for a draft, or when the text is cached. Of an image it sees only the placeholders.
"""

import itertools
from collections.abc import Sequence
from typing import Protocol

import jax

from jinfer.executor.speculative.drafter import ForwardOutput, Lengths, ModelDrafter, SequenceView, known, unread
from jinfer.executor.storage import DeviceStorage
from jinfer.models.draft.drafters import DraftFile
from jinfer.ops.batch import Chunk
from jinfer.ops.token_buffer import DeviceTokenBuffer
from jinfer.planner.plan import Plan


class ModelRunner(Protocol):
    """The engine's runner."""

    pools: list[DeviceStorage]
    states: list[DeviceStorage]

    def forward(self, chunks: Sequence[Chunk], tape: DeviceTokenBuffer | None, decoding: bool) -> ForwardOutput: ...

    def logits(self, hidden: jax.Array, rows: Sequence[int]) -> jax.Array: ...


class DraftModelDrafter(ModelDrafter):
    def __init__(self, runner: ModelRunner, file: DraftFile, plan: Plan, lengths: Lengths) -> None:
        super().__init__(plan.parallel, lengths)
        self._runner, self._plan, self.pools, self.states = runner, plan, runner.pools, runner.states
        self._computed, self._last_token = [0] * plan.parallel, file.config.vocab_size - 1

    def start(self, text: SequenceView) -> None:
        super().start(text)
        self._computed[text.slot] = text.computed

    def catch_up(self, text: SequenceView, length: int) -> None:
        while (start := self._computed[text.slot]) < length:
            self._runner.forward([self._take(text, min(length, start + self._plan.step_tokens))], None, False)

    def begin(self, texts: Sequence[SequenceView], lengths: Sequence[int], tape: DeviceTokenBuffer) -> None:
        if sum(len(text.tokens) - self._computed[text.slot] for text in texts) > self._plan.verifying_rows:
            for text in texts:
                self.catch_up(text, len(text.tokens) - 1)

    def logits(self, texts: Sequence[SequenceView], depth: int, tape: DeviceTokenBuffer) -> jax.Array:
        if depth:  # recurrent state stays at the anchor, so with it each pass takes all the drafts again
            count = depth if self.states[0].arrays else 1
            chunks = [unread(text, count, depth + 1 - count, tentative=True) for text in texts]
        else:
            chunks = [self._take(text, len(text.tokens)) for text in texts]
        run = self._runner.forward(chunks, tape if depth else None, True)
        return self._runner.logits(run.hidden, [end - 1 for end in itertools.accumulate(len(c.tokens) for c in chunks)])

    def _take(self, text: SequenceView, end: int) -> Chunk:
        start, self._computed[text.slot] = self._computed[text.slot], end
        tokens = [min(token, self._last_token) for token in text.tokens[start:end]]  # its vocabulary may be shorter
        return known(text, tokens, start)
