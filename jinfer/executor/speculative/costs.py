"""What a step costs, learnt from the steps that have run.

Its time is a sum of terms: a base, a charge for having drafts, the rows in each of a few ranges, and each model
drafter's start and tokens. A Kalman filter follows the logarithms of their prices. Most of what it meets, such as a
longer context or a busy machine, moves all of them alike, which leaves the choice of drafts as it was.
"""

from collections.abc import Sequence

import jax
import numpy as np

from jinfer.models.draft.drafters import DFLASH, DraftFile
from jinfer.models.model import Model

_EDGES = np.array([1, 2, 3, 4, 5, 8, 16, 32, np.inf])  # of the ranges of rows
_DRAFTING, _ROW, _DEAREST = 0.02, 0.06, 0.3  # first guesses, against the base; they are low, so that drafts get tried
# Standard deviations: of one step's time, then at first and with each step, of the common level and of one price.
_NOISE, _FIRST_LEVEL, _FIRST_PRICE, _LEVEL_DRIFT, _PRICE_DRIFT = 0.1, 10.0, 0.6, 0.03, 0.01
_FORGETTING = 0.001  # with each step, back towards the guesses, or a price that is too high would never be tested


def shares_of(file: DraftFile, model: Model) -> tuple[float, float]:
    """Guesses at the cost of a drafter's start and of each of its tokens, from the bytes that they read."""
    step, head = (sum(x.nbytes for x in jax.tree.leaves(part)) for part in (model.params, model.params.head))
    one_pass = (sum(tensor.nbytes for tensor in file.tensors) + (head if file.taps else 0)) / step
    one_pass = min(one_pass, _DEAREST)
    return (one_pass, _DRAFTING) if file.kind == DFLASH else (_DRAFTING, one_pass)


class StepCostModel:
    def __init__(self, shares: Sequence[tuple[float, float]]) -> None:
        """`shares` has each model drafter's guesses."""
        rows = len(_EDGES) - 1
        self._guesses = np.log([1, _DRAFTING, *[_ROW] * rows, *(share for pair in shares for share in pair)])
        self._logs, one = self._guesses.copy(), np.eye(len(self._guesses))
        self._doubt = _FIRST_LEVEL**2 + _FIRST_PRICE**2 * one
        self._doubt[2 : 2 + rows, 2 : 2 + rows] += _FIRST_PRICE**2  # what one range of rows shows holds for the others
        self._drift, self._random = _LEVEL_DRIFT**2 + _PRICE_DRIFT**2 * one, np.random.default_rng(0)

    def predict(self, sequences: int, drafts: np.ndarray, depths: np.ndarray) -> np.ndarray:
        """drafts [N] in all, and the longest draft of each model drafter, depths [N, drafters] -> times [N]

        The prices are drawn from within their doubt, so that lengths get tried whose cost is not known well enough.
        """
        prices = np.exp(self._logs + np.linalg.cholesky(self._doubt) @ self._random.standard_normal(len(self._logs)))
        return np.asarray(_terms(sequences, drafts, depths) @ prices)

    def observe(self, sequences: int, drafts: int, depths: Sequence[int], seconds: float) -> None:
        parts = _terms(sequences, np.array([drafts]), np.array([depths], int))[0] * np.exp(self._logs)
        slope, error = parts / parts.sum(), np.log(seconds / parts.sum())
        leverage = self._doubt @ slope
        variance = slope @ leverage + _NOISE**2
        # What no price can explain, such as a page fault, goes to the level, and the next step takes it back.
        likely = min(max(error, -2 * variance**0.5), 2 * variance**0.5)
        self._logs += leverage * (likely / variance) + (error - likely)
        self._logs += _FORGETTING * (self._guesses + self._logs[0] - self._logs)
        self._doubt += self._drift - leverage[:, None] * (leverage / variance)
        self._doubt *= 1 - _FORGETTING


def _terms(sequences: int, drafts: np.ndarray, depths: np.ndarray) -> np.ndarray:
    terms = np.ones((len(drafts), len(_EDGES) + 1 + 2 * depths.shape[1]))
    ranges, passes = terms[:, 2 : len(_EDGES) + 1], terms[:, len(_EDGES) + 1 :]
    terms[:, 1] = drafts > 0
    ranges[:] = np.maximum(np.minimum(sequences + drafts[:, None], _EDGES[1:]) - _EDGES[:-1], 0)
    passes[:, ::2], passes[:, 1::2] = depths > 0, depths
    return terms
