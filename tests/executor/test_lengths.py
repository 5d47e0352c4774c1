"""The choice of lengths on simulated machines, with noise, against the best fixed length."""

import random
from types import SimpleNamespace

import pytest

from jinfer.executor.speculative.costs import StepCostModel
from jinfer.executor.speculative.drafter import DraftLengths, DraftProposal, ModelDrafter
from jinfer.executor.speculative.lengths import choose_lengths

# The time of a step with so many rows, and that of a token of the drafter.
MACHINES = {
    "bound by memory": (lambda rows: max(1 + 0.02 * rows, 0.6 + 0.11 * rows), 0.12),
    "bound by arithmetic": (lambda rows: 0.4 + 0.6 * rows, 0.1),
    "passes of four": (lambda rows: 0.5 + 0.5 * -(-rows // 4), 0.05),
}


class FakeDrafter(ModelDrafter):
    start_draft = logits = None


def speed(machine, rate_at, batch=1, steps=1500, fixed=None, seed=0):
    step, token = MACHINES[machine]
    rng = random.Random(seed)
    drafter = FakeDrafter(batch, DraftLengths(1, 8, False))
    sequences = [SimpleNamespace(tokens=[], slot=slot) for slot in range(batch)]
    costs = StepCostModel([(0.02, 0.1)])
    total = 0.0
    for index in range(steps):
        proposals = [drafter.propose(sequence) for sequence in sequences]
        lengths = choose_lengths(proposals, batch, 64, [drafter], costs) if fixed is None else [fixed] * batch
        seconds = step(batch + sum(lengths)) + token * max(lengths)
        total += seconds
        noise = rng.lognormvariate(0, 0.1) * (30 if index == 0 or rng.random() < 0.01 else 1) * (1 + index // 200 % 2)
        costs.observe(batch, sum(lengths), [max(lengths)], 0.01 * seconds * noise)
        for sequence, length in zip(sequences, lengths, strict=True):
            accepted = next((i for i in range(length) if rng.random() > rate_at(index / steps)), length)
            drafter.record_acceptance(sequence, length, accepted)
            sequence.tokens += [0] * (1 + accepted)
    return sum(len(sequence.tokens) for sequence in sequences) / total


@pytest.mark.parametrize("batch", [1, 4])
@pytest.mark.parametrize("rate", [0, 0.3, 0.8])
@pytest.mark.parametrize("machine", MACHINES)
def test_it_comes_close_to_the_best_fixed_length_and_never_loses_to_none(machine, rate, batch):
    step, token = MACHINES[machine]
    fixed = [batch * sum(rate**i for i in range(k + 1)) / (step(batch * (k + 1)) + token * k) for k in range(9)]
    found = speed(machine, lambda _: rate, batch, steps=600)
    assert found > max(0.88 * max(fixed), 0.97 * fixed[0])


@pytest.mark.parametrize("rate_at", [lambda done: 0.9 * (done < 0.1), lambda done: 0.9 * (done > 0.8)])
def test_it_follows_a_drafter_that_gets_worse_or_better(rate_at):
    assert speed("bound by memory", rate_at) > 1.1 * speed("bound by memory", rate_at, fixed=0)


def test_one_sequence_does_not_race_ahead_at_the_cost_of_the_others():
    costs = SimpleNamespace(predict=lambda sequences, drafts, _: 0.6 + 0.1 * (sequences + drafts))
    (alone,), (beside_one,), (crowded,) = (
        choose_lengths([DraftProposal(None, [0.97] * 60)], n, 64, [], costs) for n in (1, 2, 8)
    )
    assert alone > beside_one > crowded == 0


def test_fixed_lengths_share_the_rows_and_short_drafts_are_all_or_nothing():
    model = object()
    costs = StepCostModel([(0.02, 0.1)])
    assert choose_lengths([DraftProposal(model, [0.01] * 8, is_fixed=True)] * 2, 2, 64, [model], costs) == [8, 8]
    assert choose_lengths([DraftProposal(model, [0.01] * 8, is_fixed=True)] * 2, 3, 9, [model], costs) == [3, 3]
    for rate, length in [(0.9, 40), (0.3, 0)]:
        assert choose_lengths([DraftProposal(None, [rate] * 50, min_length=40)], 1, 64, [model], costs) == [length]
