"""Predicts the time of a decoding step, from the steps that have run.

The time is a sum of terms: a base, a charge for having drafts, the rows in each of a few ranges, and each model
drafter's start and tokens. A Kalman filter follows the logarithms of their costs. Most of what it meets, such as a
longer context or a busy machine, moves all of them alike, which leaves the choice of drafts as it was.
"""

import itertools
from collections.abc import Sequence

import jax
import numpy as np

from jinfer.models.draft.drafters import DFLASH, DraftFile
from jinfer.models.model import Model

_ROW_EDGES = np.array([1, 2, 3, 4, 5, 8, 16, 32, np.inf])
_ROW_RANGES = len(_ROW_EDGES) - 1
_ROW_TERMS = slice(2, 2 + _ROW_RANGES)  # after the base and the charge for drafts, and before the drafters' terms

# The first estimates, as shares of the base. They are low, so that drafts get tried.
_OVERHEAD = 0.02
_ROW_COST = 0.06
_MAX_PASS_COST = 0.3

# Standard deviations. The level is what all costs have in common, and the drifts are for each step.
_STEP_NOISE = 0.1
_INITIAL_LEVEL = 10.0
_INITIAL_COST = 0.6
_LEVEL_DRIFT = 0.03
_COST_DRIFT = 0.01

_FORGETTING = 0.001  # with each step, towards the first estimates, or a cost that is too high would never be tested


def estimate_draft_costs(file: DraftFile, model: Model) -> tuple[float, float]:
    """Estimates the cost of a drafter's start and of each of its tokens, from the bytes that they read."""
    step_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(model.params))
    pass_bytes = sum(tensor.nbytes for tensor in file.tensors)
    if file.taps:  # it shares the target's LM head
        pass_bytes += sum(leaf.nbytes for leaf in jax.tree.leaves(model.params.head))
    pass_cost = min(pass_bytes / step_bytes, _MAX_PASS_COST)
    return (pass_cost, _OVERHEAD) if file.kind == DFLASH else (_OVERHEAD, pass_cost)


class StepCostModel:
    """Learns the costs. `draft_costs` has the result of `estimate_draft_costs` for each model drafter."""

    def __init__(self, draft_costs: Sequence[tuple[float, float]]) -> None:
        self._prior = np.log([1, _OVERHEAD, *[_ROW_COST] * _ROW_RANGES, *itertools.chain(*draft_costs)])
        self._log_costs = self._prior.copy()
        identity = np.eye(len(self._prior))
        self._covariance = _INITIAL_LEVEL**2 + _INITIAL_COST**2 * identity
        self._covariance[_ROW_TERMS, _ROW_TERMS] += _INITIAL_COST**2  # what one range of rows shows holds for all
        self._drift = _LEVEL_DRIFT**2 + _COST_DRIFT**2 * identity
        self._random = np.random.default_rng(0)

    def predict(self, sequences: int, drafts: np.ndarray, depths: np.ndarray) -> np.ndarray:
        """Returns the times of N steps, given their draft tokens [N] and each model's longest draft [N, drafters].

        The costs are sampled from their distribution (Thompson sampling), so that lengths of uncertain cost get tried.
        """
        noise = np.linalg.cholesky(self._covariance) @ self._random.standard_normal(len(self._log_costs))
        return np.asarray(_terms(sequences, drafts, depths) @ np.exp(self._log_costs + noise))

    def observe(self, sequences: int, drafts: int, depths: Sequence[int], seconds: float) -> None:
        """Updates the filter with the time of one step."""
        parts = _terms(sequences, np.array([drafts]), np.array([depths], int))[0] * np.exp(self._log_costs)
        gradient = parts / parts.sum()
        error = np.log(seconds / parts.sum())
        cross_covariance = self._covariance @ gradient
        variance = gradient @ cross_covariance + _STEP_NOISE**2
        # What no cost can explain, such as a page fault, goes to the level, and the next step takes it back.
        clipped = min(max(error, -2 * variance**0.5), 2 * variance**0.5)
        self._log_costs += cross_covariance * (clipped / variance) + (error - clipped)
        self._log_costs += _FORGETTING * (self._prior + self._log_costs[0] - self._log_costs)
        self._covariance += self._drift - cross_covariance[:, None] * (cross_covariance / variance)
        self._covariance *= 1 - _FORGETTING


def _terms(sequences: int, drafts: np.ndarray, depths: np.ndarray) -> np.ndarray:
    """Returns how often each of N steps pays each cost, as [N, costs]."""
    terms = np.ones((len(drafts), _ROW_TERMS.stop + 2 * depths.shape[1]))
    terms[:, 1] = drafts > 0
    rows = sequences + drafts[:, None]
    terms[:, _ROW_TERMS] = np.maximum(np.minimum(rows, _ROW_EDGES[1:]) - _ROW_EDGES[:-1], 0)
    drafter_terms = terms[:, _ROW_TERMS.stop :]
    drafter_terms[:, ::2] = depths > 0
    drafter_terms[:, 1::2] = depths
    return terms
