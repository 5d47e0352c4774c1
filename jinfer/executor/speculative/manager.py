"""Gives the sequences of a step their drafts: it gathers the drafters' offers, chooses lengths, and has them drawn."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import jax
import numpy as np

from jinfer.devices.devices import DeviceGroup
from jinfer.engine.sequence import Sequence
from jinfer.executor.mesh import DeviceMesh
from jinfer.executor.model_runner import ModelRunner
from jinfer.executor.sampler import Sampler
from jinfer.executor.speculative.costs import StepCostModel
from jinfer.executor.speculative.draft_model import DraftModelDrafter
from jinfer.executor.speculative.drafter import Drafter, DraftProposal, Lengths, ModelDrafter
from jinfer.executor.speculative.hidden_state import HiddenStateDrafter
from jinfer.executor.speculative.lengths import choose_lengths
from jinfer.executor.speculative.ngram_drafter import NgramDrafter
from jinfer.executor.verifier import SampleRow
from jinfer.models.decoder import Params
from jinfer.models.model import Model
from jinfer.ops.token_buffer import UNREAD
from jinfer.planner.device_map import DeviceMap
from jinfer.planner.plan import Plan

_LONGEST = 8  # of the drafts that a model makes a token at a time, unless the user sets it
# A small model's step is so short that choosing and timing would cost it several percent. So while nothing is drafted,
# they are done once in so many steps, or when an offer comes that is better than the last.
_REST = 8
_WORTH_WAITING = 0.5  # the chance for which the device is left idle until the host has read its tokens


@dataclass
class Draft:
    """A model's `tokens` are UNREAD. The device draws each into row `row` of one of the `arrays`."""

    drafter: Drafter
    tokens: list[int]
    row: int = 0
    arrays: list[jax.Array] = field(default_factory=list)

    def read(self) -> list[int]:
        return [int(np.asarray(array)[self.row]) for array in self.arrays[: len(self.tokens)]] or self.tokens


class DraftManager:
    def __init__(
        self,
        model: Model,
        plan: Plan,
        meshes: Mapping[DeviceGroup, DeviceMesh],
        runner: ModelRunner,
        sampler: Sampler,
        costs: StepCostModel,
    ) -> None:
        self._sampler, self._options, self._rows = sampler, plan.drafts, plan.verifying_rows
        self.models: list[ModelDrafter] = []
        for index, (file, weights) in enumerate(zip(plan.drafters, model.drafters, strict=True)):
            fixed = plan.drafts.spec_draft_n_max
            most = min(fixed or file.longest or max(_LONGEST, plan.drafts.spec_draft_n_min), file.longest or self._rows)
            lengths = Lengths(min(max(1, plan.drafts.spec_draft_n_min), most), most, fixed is not None)
            group = plan.drafter_groups[index]
            if isinstance(weights, Params):
                layout, shapes = DeviceMap.on(group, file.config.layers), {group: plan.drafter_shapes(index)}
                self.models.append(
                    DraftModelDrafter(ModelRunner(weights, layout, shapes, meshes, plan, False), file, plan, lengths)
                )
            else:
                self.models.append(
                    HiddenStateDrafter(weights, index, meshes[group], runner.packer, plan, lengths, runner.buckets)
                )
        self._drafters: list[Drafter] = [*[NgramDrafter(plan.drafts, self._rows)] * plan.drafts.looks_up, *self.models]
        self._costs = costs
        self._plain_steps, self._declined = 0, 0.0  # in a row; and the best chance that was not taken in them

    def start(self, sequence: Sequence) -> None:
        for drafter in self._drafters:
            drafter.start(sequence)

    def catch_up(self, sequence: Sequence, length: int) -> None:
        for drafter in self.models:
            drafter.catch_up(sequence, length)

    def needs_tokens(self, running: list[Sequence]) -> bool:
        """Whether an unsettled step stands in the way of a good draft."""
        if len(running) >= self._rows or not all(sequence.is_replying for sequence in running):
            return False
        offers = filter(None, (self._offer(sequence, unsettled=False) for sequence in running))
        chance = max((offer.promise for offer in offers if offer.drafter.needs_tokens), default=0)
        return chance >= _WORTH_WAITING and self._is_news(chance)

    def propose(self, sequences: list[Sequence], make_room: Callable[[Sequence, int], bool]) -> dict[Sequence, Draft]:
        """For a step in which all decode. `make_room` finds a sequence the pages for so many drafts."""
        offers = {sequence: offer for sequence in sequences if (offer := self._offer(sequence, sequence.unread > 0))}
        if not self._is_news(best := max((offer.promise for offer in offers.values()), default=0)):
            return {}
        lengths = choose_lengths(list(offers.values()), len(sequences), self._rows, self.models, self._costs)
        self._declined = 0 if any(lengths) else min(1.1 * best, 0.99)
        drafts = {
            sequence: Draft(offer.drafter, list(offer.tokens[:length]) or [UNREAD] * length)
            for (sequence, offer), length in zip(offers.items(), lengths, strict=True)
            if length and make_room(sequence, length)
        }
        for drafter in self.models:
            if own := {sequence: draft for sequence, draft in drafts.items() if draft.drafter is drafter}:
                self._draw(drafter, own)
        return {sequence: draft for sequence, draft in drafts.items() if len(draft.tokens) >= offers[sequence].least}

    def review(self, sequence: Sequence, draft: Draft, accepted: int) -> None:
        if isinstance(draft.drafter, ModelDrafter):
            draft.drafter.review(sequence, len(draft.tokens), accepted)

    def timed(self, sequences: int, drafts: Mapping[Sequence, Draft], seconds: float) -> None:
        """A step without a prefill has taken so long."""
        self._plain_steps = 0 if drafts else self._plain_steps + 1
        if self._drafters and (drafts or self._plain_steps % _REST == 1):
            depths = [max((len(d.arrays) for d in drafts.values() if d.drafter is m), default=0) for m in self.models]
            self._costs.observe(sequences, sum(len(draft.tokens) for draft in drafts.values()), depths, seconds)

    def _is_news(self, chance: float) -> bool:
        """Whether it beats what has been declined, or the rest is over."""
        return chance > self._declined * (self._plain_steps % _REST > 0)

    def _offer(self, sequence: Sequence, unsettled: bool) -> DraftProposal | None:
        """The offer whose first token is the likeliest, cut to what the sequence may still have."""
        room = sequence.limit - 1 - sequence.length
        offers = (drafter.offer(sequence) for drafter in self._drafters if not (unsettled and drafter.needs_tokens))
        fitting = [offer for offer in offers if offer and min(room, len(offer.chances)) >= offer.least]
        best = max(fitting, key=lambda offer: offer.chances[0], default=None)
        return best and best._replace(chances=best.chances[:room])

    def _draw(self, drafter: ModelDrafter, drafts: dict[Sequence, Draft]) -> None:
        sequences = sorted(drafts, key=lambda sequence: -len(drafts[sequence].tokens))
        arrays: list[jax.Array] = []
        drafter.begin(sequences, [len(drafts[sequence].tokens) for sequence in sequences], self._sampler.tape)
        for row, sequence in enumerate(sequences):
            drafts[sequence].row, drafts[sequence].arrays = row, arrays
        for depth in itertools.count():
            # A draft that has been cut short keeps its row for as long as a later one goes on.
            while sequences and len(drafts[sequences[-1]].tokens) <= depth:
                sequences.pop()
            if not sequences:
                return
            logits = drafter.logits(sequences, depth, self._sampler.tape)
            arrays.append(self._sampler.guess(logits, [SampleRow(sequence.slot, depth) for sequence in sequences]))
            if floor := self._options.spec_draft_p_min:
                for sequence, chance in zip(sequences, self._sampler.confidence(logits, arrays[-1]), strict=False):
                    if chance < floor:
                        del drafts[sequence].tokens[depth:]
