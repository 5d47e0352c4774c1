"""How much of each offer to draft: whatever is best for the geometric mean of the speeds, which may be nothing.

The step's total of tokens would be a worse aim: it lets one sequence race ahead while all the others pay for its rows.
"""

import itertools
import math
import operator
from collections.abc import Sequence

import numpy as np

from jinfer.executor.speculative.costs import StepCostModel
from jinfer.executor.speculative.drafter import Drafter, DraftProposal

# By which drafts must promise to beat a plain step, since both sides are estimates. Several sequences ask for more:
# luck spreads their ends, and the last then runs in steps that could have served all.
_MARGIN, _CROWDED_MARGIN = 1.03, 1.2


def choose_lengths(
    offers: Sequence[DraftProposal], sequences: int, rows: int, models: Sequence[Drafter], costs: StepCostModel
) -> list[int]:
    """A step of `sequences` has room for `rows`. Drafts take them in the order of their worth."""
    tokens = [
        (not offer.is_fixed, depth if offer.is_fixed else -worth, depth, index, worth)
        for index, offer in enumerate(offers)
        for depth, worth in enumerate(_worths(offer.chances), 1)
    ]
    tokens = sorted(tokens)[: rows - sequences]
    gains, depths = np.full(len(tokens) + 1, -np.inf), np.zeros((len(tokens) + 1, len(models)), int)
    gains[0], total, too_short = _MARGIN if sequences == 1 else _CROWDED_MARGIN, 0.0, 0
    for count, (is_free, _, depth, index, worth) in enumerate(tokens, 1):
        offer, total = offers[index], total + worth
        too_short += (depth == 1) - (depth == offer.least)
        if offer.drafter in models:
            depths[count, models.index(offer.drafter)] = depth
        if not is_free:
            gains[:count] = -np.inf
        if not (is_free and too_short):
            gains[count] = math.exp(total / sequences)
    times = costs.predict(sequences, np.arange(len(gains)), np.maximum.accumulate(depths))
    lengths = [0] * len(offers)
    for _, _, depth, index, _ in tokens[: (gains / times).argmax()]:
        lengths[index] = depth
    return lengths


def _worths(chances: Sequence[float]) -> list[float]:
    """What each draft adds to the logarithm of the tokens that its sequence may expect from the step."""
    tokens = itertools.accumulate(itertools.accumulate(chances, operator.mul), initial=1.0)
    return [math.log(after / before) for before, after in itertools.pairwise(tokens)]
