"""How much of each offer to draft: whatever gives the step the most tokens a second, which may be nothing."""

import itertools
import operator
from collections.abc import Sequence

import numpy as np

from jinfer.speculation.costs import Costs
from jinfer.speculation.drafter import Drafter, Offer

_MARGIN = 1.03  # by which drafts must promise to beat a plain step, since both sides are estimates


def choose_lengths(
    offers: Sequence[Offer], sequences: int, rows: int, models: Sequence[Drafter], costs: Costs
) -> list[int]:
    """A step of `sequences` has room for `rows`. Drafts take them in the order of their chance to stand."""
    tokens = [
        (not offer.is_fixed, depth if offer.is_fixed else -survival, depth, index, survival)
        for index, offer in enumerate(offers)
        for depth, survival in enumerate(itertools.accumulate(offer.chances, operator.mul), 1)
    ]
    tokens = sorted(tokens)[: rows - sequences]
    gains, depths = np.full(len(tokens) + 1, -np.inf), np.zeros((len(tokens) + 1, len(models)), int)
    gains[0], gain, too_short = sequences * _MARGIN, float(sequences), 0
    for count, (is_free, _, depth, index, survival) in enumerate(tokens, 1):
        offer, gain = offers[index], gain + survival
        too_short += (depth == 1) - (depth == offer.least)
        if offer.drafter in models:
            depths[count, models.index(offer.drafter)] = depth
        if not is_free:
            gains[:count] = -np.inf
        if not (is_free and too_short):
            gains[count] = gain
    times = costs.predict(sequences, np.arange(len(gains)), np.maximum.accumulate(depths))
    lengths = [0] * len(offers)
    for _, _, depth, index, _ in tokens[: (gains / times).argmax()]:
        lengths[index] = depth
    return lengths
