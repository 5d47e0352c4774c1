"""Gives the sequences of a step their drafts: it gathers proposals, chooses their lengths, and runs the drafters."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import jax
import numpy as np

from jinfer.devices.devices import DeviceGroup
from jinfer.executor.inputs import SequenceView
from jinfer.executor.mesh import DeviceMesh
from jinfer.executor.model_runner import ModelRunner
from jinfer.executor.sampler import Sampler
from jinfer.executor.speculative.costs import StepCostModel
from jinfer.executor.speculative.draft_model import DraftModelDrafter
from jinfer.executor.speculative.drafter import Drafter, DraftLengths, DraftProposal, ModelDrafter
from jinfer.executor.speculative.hidden_state import HiddenStateDrafter
from jinfer.executor.speculative.lengths import choose_lengths
from jinfer.executor.speculative.ngram_drafter import NgramDrafter
from jinfer.executor.verifier import SampleRow
from jinfer.models.decoder import Params
from jinfer.models.draft.drafters import DraftFile
from jinfer.models.model import Model
from jinfer.ops.token_buffer import UNREAD
from jinfer.planner.device_map import DeviceMap
from jinfer.planner.plan import Plan

_MAX_LENGTH = 8  # of the drafts that a model makes a token at a time, unless the user sets it
# A small model's step is so short that choosing and timing would cost it several percent. So while nothing is drafted,
# they are done once in so many steps, or when a proposal is better than the last.
_RECHECK_STEPS = 8
_WORTH_WAITING = 0.5  # the acceptance probability for which the device is left idle until the host has read its tokens


@dataclass
class Draft:
    """The draft tokens of one sequence. A model's are UNREAD: the device samples each into a row of one of `arrays`."""

    drafter: Drafter
    tokens: list[int]
    min_length: int
    row: int = 0
    arrays: list[jax.Array] = field(default_factory=list)

    def read(self) -> list[int]:
        """Returns the tokens, after waiting for the device if it has them."""
        if not self.arrays:
            return self.tokens
        return [int(np.asarray(array)[self.row]) for array in self.arrays[: len(self.tokens)]]


class DraftManager:
    """Owns the drafters, and decides for each decoding step which of them draft how many tokens."""

    def __init__(
        self,
        model: Model,
        plan: Plan,
        meshes: Mapping[DeviceGroup, DeviceMesh],
        target: ModelRunner,
        sampler: Sampler,
        costs: StepCostModel,
    ) -> None:
        self._sampler = sampler
        self._costs = costs
        self._min_confidence = plan.drafts.spec_draft_p_min
        self._max_rows = plan.verifying_rows
        self.model_drafters: list[ModelDrafter] = []
        for index, (file, weights) in enumerate(zip(plan.drafters, model.drafters, strict=True)):
            lengths = _draft_lengths(file, plan)
            group = plan.drafter_groups[index]
            if isinstance(weights, Params):
                device_map = DeviceMap.on(group, file.config.layers)
                shapes = {group: plan.drafter_shapes(index)}
                runner = ModelRunner(weights, device_map, shapes, meshes, plan, is_target=False)
                self.model_drafters.append(DraftModelDrafter(runner, file, plan, lengths))
            else:
                self.model_drafters.append(HiddenStateDrafter(weights, index, meshes[group], target, plan, lengths))
        self._drafters: list[Drafter] = list(self.model_drafters)
        if plan.drafts.uses_ngrams:
            self._drafters.insert(0, NgramDrafter(plan.drafts, self._max_rows))
        self._plain_steps = 0  # consecutive steps without a draft
        self._declined = 0.0  # the best priority that was declined in them

    def start(self, sequence: SequenceView) -> None:
        for drafter in self._drafters:
            drafter.start(sequence)

    def needs_tokens(self, sequences: Sequence[SequenceView]) -> bool:
        """Whether a good draft is to be had only after the batches in flight have been read."""
        if len(sequences) >= self._max_rows or not all(sequence.is_decoding for sequence in sequences):
            return False
        best = 0.0
        for sequence in sequences:
            proposal = self._best_proposal(sequence, has_unread=False)
            if proposal and proposal.drafter.needs_tokens:
                best = max(best, proposal.priority)
        return best >= _WORTH_WAITING and self._is_worth_checking(best)

    def propose(self, sequences: Sequence[SequenceView]) -> dict[SequenceView, Draft]:
        """Chooses the drafts of a step in which all sequences decode. No model has run for them yet."""
        proposals = {}
        for sequence in sequences:
            proposal = self._best_proposal(sequence, has_unread=sequence.unread > 0)
            if proposal:
                proposals[sequence] = proposal
        best = max((proposal.priority for proposal in proposals.values()), default=0)
        if not self._is_worth_checking(best):
            return {}
        candidates = list(proposals.values())
        lengths = choose_lengths(candidates, len(sequences), self._max_rows, self.model_drafters, self._costs)
        self._declined = 0 if any(lengths) else min(1.1 * best, 0.99)
        drafts = {}
        for (sequence, proposal), length in zip(proposals.items(), lengths, strict=True):
            if length:
                tokens = list(proposal.tokens[:length]) if proposal.tokens else [UNREAD] * length
                drafts[sequence] = Draft(proposal.drafter, tokens, proposal.min_length)
        return drafts

    def draft(self, drafts: dict[SequenceView, Draft]) -> dict[SequenceView, Draft]:
        """Runs the model drafters for their drafts, and returns those that are long enough to verify."""
        for drafter in self.model_drafters:
            own = {sequence: draft for sequence, draft in drafts.items() if draft.drafter is drafter}
            if own:
                self._run_drafter(drafter, own)
        return {sequence: draft for sequence, draft in drafts.items() if len(draft.tokens) >= draft.min_length}

    def record_time(self, sequences: int, drafts: Collection[Draft], seconds: float) -> None:
        """Gives the time of a decoding step to the cost model."""
        self._plain_steps = 0 if drafts else self._plain_steps + 1
        if drafts or self._plain_steps % _RECHECK_STEPS == 1:
            depths = []
            for drafter in self.model_drafters:
                depths.append(max((len(draft.arrays) for draft in drafts if draft.drafter is drafter), default=0))
            self._costs.observe(sequences, sum(len(draft.tokens) for draft in drafts), depths, seconds)

    def _is_worth_checking(self, priority: float) -> bool:
        """Whether a proposal beats what has been declined, or it is time to check again."""
        if self._plain_steps % _RECHECK_STEPS == 0:
            return priority > 0
        return priority > self._declined

    def _best_proposal(self, sequence: SequenceView, has_unread: bool) -> DraftProposal | None:
        """Returns the proposal whose first token is the likeliest, trimmed to what the sequence may still have."""
        room = sequence.max_length - 1 - sequence.length
        best = None
        for drafter in self._drafters:
            if has_unread and drafter.needs_tokens:
                continue
            proposal = drafter.propose(sequence)
            if proposal is None or min(room, len(proposal.probabilities)) < proposal.min_length:
                continue
            if best is None or proposal.probabilities[0] > best.probabilities[0]:
                best = proposal
        return best._replace(probabilities=best.probabilities[:room]) if best else None

    def _run_drafter(self, drafter: ModelDrafter, drafts: dict[SequenceView, Draft]) -> None:
        """Samples a drafter's tokens, one depth at a time. A draft ends early where its confidence is too low."""
        sequences = sorted(drafts, key=lambda sequence: -len(drafts[sequence].tokens))
        lengths = [len(drafts[sequence].tokens) for sequence in sequences]
        drafter.start_draft(sequences, lengths, self._sampler.token_buffer)
        arrays: list[jax.Array] = []
        for row, sequence in enumerate(sequences):
            drafts[sequence].row = row
            drafts[sequence].arrays = arrays
        for depth in itertools.count():
            # A draft that has been cut short keeps its row for as long as a later one goes on.
            while sequences and len(drafts[sequences[-1]].tokens) <= depth:
                sequences.pop()
            if not sequences:
                return
            logits = drafter.logits(sequences, depth, self._sampler.token_buffer)
            tokens = self._sampler.sample_drafts(logits, [SampleRow(sequence.slot, depth) for sequence in sequences])
            arrays.append(tokens)
            if self._min_confidence:
                for sequence, confidence in zip(sequences, self._sampler.confidence(logits, tokens), strict=False):
                    if confidence < self._min_confidence:
                        del drafts[sequence].tokens[depth:]


def _draft_lengths(file: DraftFile, plan: Plan) -> DraftLengths:
    """Returns the bounds that the user's options and the drafter's own limit set on its drafts."""
    options = plan.drafts
    wanted = options.spec_draft_n_max or file.longest or max(_MAX_LENGTH, options.spec_draft_n_min)
    longest = min(wanted, file.longest or plan.verifying_rows)
    shortest = min(max(1, options.spec_draft_n_min), longest)
    return DraftLengths(shortest, longest, is_fixed=options.spec_draft_n_max is not None)
