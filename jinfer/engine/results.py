"""What a settled step means for its sequences: their tokens, events and ends, and the counters."""

import dataclasses
import time

import jax
import numpy as np

from jinfer.engine.faults import NotFiniteError
from jinfer.engine.request import Event, FinishReason, Logits, PrefillEvent, TokenEvent
from jinfer.engine.scheduler import ScheduledTokens, Scheduler
from jinfer.engine.sequence import Sequence
from jinfer.engine.stats import Counters
from jinfer.errors import JinferError, RequestError
from jinfer.executor.model_runner import ModelRunner
from jinfer.executor.outputs import Logprob
from jinfer.executor.verifier import REJECTED
from jinfer.models.model import Model
from jinfer.ops.sample import NONE_ALLOWED, NOT_FINITE
from jinfer.planner.plan import LOGIT_ROWS
from jinfer.text.grammar.state import GrammarState


class Results:
    def __init__(self, model: Model, runner: ModelRunner, scheduler: Scheduler, counters: Counters) -> None:
        self._model, self._runner, self._scheduler, self._counters = model, runner, scheduler, counters

    def take(self, sequence: Sequence, results: list[tuple[int, Logprob | None]]) -> None:
        """The verifier's results for a sequence's rows: its anchor's, then one for each draft."""
        standing = [result for result in results if result[0] != REJECTED]
        sequence.unread -= len(results)
        sequence.computed -= len(results) - len(standing)
        if drafted := len(results) - 1:
            sequence.drafted += drafted
            sequence.accepted += len(standing) - 1
            self._counters.count_draft(drafted, len(standing) - 1)
        for token, logprob in standing:
            if sequence.slot >= 0:
                self._accept(sequence, token, logprob)

    def _accept(self, sequence: Sequence, token: int, logprob: Logprob | None) -> None:
        position, is_end = len(sequence.tokens), token in self._model.tokenizer.end_ids
        if token < 0 or is_end:
            sequence.computed = position  # `feed` kept the next step away from its state
        if token == NOT_FINITE:
            raise NotFiniteError(f"the logits at position {position} are not finite")
        if token == NONE_ALLOWED:
            return self._end(sequence, RequestError("logit_bias or ignore_eos bans every token that may come next"))
        if is_end and (guide := _guide_past_end(sequence)):
            sequence.request = dataclasses.replace(sequence.request, grammar=guide)
            return self._scheduler.redraw(sequence)
        sequence.tokens.append(token)
        self._counters.predicted_tokens += 1
        self._counters.longest_sequence = max(self._counters.longest_sequence, position + 1)
        if is_end or position + 1 == sequence.limit:
            return self._end(sequence, self._progress(sequence, token, logprob, "stop" if is_end else "length"))
        sequence.deliver(self._progress(sequence, token, logprob, None))
        if sequence.breakers:
            sequence.breakers.accept(token)
        if sequence.request.grammar:
            try:
                sequence.request.grammar.accept(token)
            except JinferError as error:
                self.fail(sequence, error)
        return None

    def fail(self, sequence: Sequence, error: JinferError) -> None:
        sequence.computed = 0  # its state may lie anywhere in a run of drafts, so the reply is not cached
        self._end(sequence, error)

    def cut_off(self, sequence: Sequence) -> None:
        """It has reached its limit with no token to draw."""
        self._end(sequence, self._progress(sequence, None, None, "length"))

    def _end(self, sequence: Sequence, event: Event) -> None:
        self._scheduler.finish(sequence)
        sequence.deliver(event)

    def report_logits(self, work: ScheduledTokens, hidden: jax.Array, row: int) -> None:
        sequence, start, end = work
        positions = range(max(start, sequence.reported), end)
        sequence.reported += len(positions)
        for index in range(0, len(positions), LOGIT_ROWS):
            rows = [row + position - start for position in positions[index : index + LOGIT_ROWS]]
            logits = np.asarray(self._runner.logits(hidden, rows))[: len(rows)]
            if not (is_finite := np.isfinite(logits).all(axis=1)).all():
                raise NotFiniteError(f"the logits at position {positions[index + is_finite.argmin()]} are not finite")
            sequence.deliver(Logits(logits))

    def report_prefill(self, sequence: Sequence, processed: int) -> None:
        sequence.deliver(PrefillEvent(len(sequence.tokens), sequence.cached or 0, processed, _age(sequence)))

    @staticmethod
    def _progress(
        sequence: Sequence, token: int | None, logprob: Logprob | None, end: FinishReason | None
    ) -> TokenEvent:
        return TokenEvent(
            token, logprob, end, _age(sequence), sequence.cached or 0, sequence.drafted, sequence.accepted
        )

    def count(self, step: list[ScheduledTokens], seconds: float) -> None:
        prompt = sum(max(0, min(end, len(sequence.request.prompt)) - start) for sequence, start, end in step)
        share, counters = prompt / sum(end - start for _, start, end in step), self._counters
        counters.prompt_tokens += prompt
        counters.prompt_seconds += share * seconds
        counters.predicted_seconds += (1 - share) * seconds
        counters.steps += 1
        counters.busy_slots += len(step)


def _age(sequence: Sequence) -> float:
    return time.perf_counter() - (sequence.started or 0)


def _guide_past_end(sequence: Sequence) -> GrammarState | None:
    request = sequence.request
    if request.on_end_token is None:
        return None
    return request.on_end_token(sequence.tokens[len(request.prompt) :], request.grammar)
