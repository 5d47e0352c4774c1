"""Chooses how much of each proposal to draft: what is best for the geometric mean of the speeds, which may be nothing.

The step's total of tokens would be a worse aim: it lets one sequence race ahead while all the others pay for its rows.
"""

import itertools
import math
import operator
from collections.abc import Sequence

import numpy as np

from jinfer.executor.speculative.costs import StepCostModel
from jinfer.executor.speculative.drafter import Drafter, DraftProposal

# Drafts must promise to beat a plain step by this factor, since both sides are estimates. Several sequences ask for
# more: luck spreads their ends, and the last then runs in steps that could have served all.
_MARGIN = 1.03
_BATCH_MARGIN = 1.2


def choose_lengths(
    proposals: Sequence[DraftProposal], sequences: int, rows: int, models: Sequence[Drafter], costs: StepCostModel
) -> list[int]:
    """Returns a length for each proposal, in a step of so many `sequences` that has room for `rows`.

    The draft tokens are ranked: those of fixed drafts by depth, and then the others by their gain. Each prefix of that
    ranking is a candidate step, and the one with the best speedup for its predicted time wins.
    """
    ranking = []
    for index, proposal in enumerate(proposals):
        for depth, gain in enumerate(_log_gains(proposal.probabilities), 1):
            rank: tuple[int, float] = (0, depth) if proposal.is_fixed else (1, -gain)
            ranking.append((rank, depth, index, gain))
    tokens = [(depth, index, gain) for _, depth, index, gain in sorted(ranking)[: rows - sequences]]

    speedups = np.full(len(tokens) + 1, -np.inf)  # by the number of draft tokens; -inf rules a candidate out
    speedups[0] = _MARGIN if sequences == 1 else _BATCH_MARGIN
    depths = np.zeros((len(tokens) + 1, len(models)), int)
    total_gain = 0.0
    too_short = 0  # drafts that have begun, and are still below their least length
    for count, (depth, index, gain) in enumerate(tokens, 1):
        proposal = proposals[index]
        total_gain += gain
        if depth == 1:
            too_short += 1
        if depth == proposal.min_length:
            too_short -= 1
        if proposal.drafter in models:
            depths[count, models.index(proposal.drafter)] = depth
        if proposal.is_fixed:
            speedups[:count] = -np.inf
        if proposal.is_fixed or not too_short:
            speedups[count] = math.exp(total_gain / sequences)

    times = costs.predict(sequences, np.arange(len(speedups)), np.maximum.accumulate(depths))
    lengths = [0] * len(proposals)
    for depth, index, _ in tokens[: (speedups / times).argmax()]:
        lengths[index] = depth
    return lengths


def _log_gains(probabilities: Sequence[float]) -> list[float]:
    """Returns what each draft token adds to the logarithm of the tokens that its sequence may expect from the step."""
    survival = itertools.accumulate(probabilities, operator.mul)
    expected_tokens = itertools.accumulate(survival, initial=1.0)
    return [math.log(after / before) for before, after in itertools.pairwise(expected_tokens)]
