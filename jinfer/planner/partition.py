"""Partitions the layers among pipeline stages, so that the fullest device is as empty as it can be."""

from collections.abc import Sequence

import numpy as np


def partition_layers(costs: Sequence[np.ndarray], fixed: Sequence[int], capacities: Sequence[int]) -> list[int]:
    """Returns where each device's layers end. Every device gets at least one layer.

    For each device, `costs` has the bytes that each layer would take there, and `fixed` the bytes that it needs anyway.
    The method is dynamic programming over the devices.
    """
    layers = len(costs[0])
    bounds = np.arange(layers + 1)
    # This is the least fill of the fullest device, by the number of layers that the devices so far hold.
    best = np.where(bounds == 0, 0, np.inf)
    best_starts = []
    for cost, base, capacity in zip(costs, fixed, capacities, strict=True):
        sums = np.append(0, np.cumsum(cost))
        fill = (base + sums - sums[:, None]) / max(capacity, 1)  # [start, end]
        fill = np.where(bounds[:, None] < bounds, fill, np.inf)
        fill = np.maximum(fill, best[:, None])
        best = fill.min(axis=0)
        best_starts.append(fill.argmin(axis=0))
    ends = [layers]
    for start_by_end in reversed(best_starts[1:]):
        ends.insert(0, int(start_by_end[ends[0]]))
    return ends
