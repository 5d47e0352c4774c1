"""Cuts a run of layers among devices so that the fullest is as empty as it can be."""

from collections.abc import Sequence

import numpy as np


def even_fill(costs: Sequence[np.ndarray], fixed: Sequence[int], rooms: Sequence[int]) -> list[int]:
    """For each device: the bytes that each layer would take there, the bytes that it needs anyway, and its room.

    Gives the end of each one's layers, of which it has at least one.
    """
    places = np.arange(len(costs[0]) + 1)
    worst, starts = np.where(places == 0, 0, np.inf), []  # by the number of layers that the devices so far hold
    for cost, own, room in zip(costs, fixed, rooms, strict=True):
        sums = np.append(0, np.cumsum(cost))
        fill = np.where(places[:, None] < places, (own + sums - sums[:, None]) / max(room, 1), np.inf)  # [start, end]
        fill = np.maximum(fill, worst[:, None])
        worst = fill.min(axis=0)
        starts.append(fill.argmin(axis=0))
    ends = [len(costs[0])]
    for start in starts[:0:-1]:
        ends.insert(0, int(start[ends[0]]))
    return ends
