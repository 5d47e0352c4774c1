"""How tensor parallelism divides a tensor among devices."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

from jinfer.ops.collectives import Collective

ROWS = -2
COLUMNS = -1


@dataclass(frozen=True)
class ShardAxis:
    """A logical axis of `units` units, such as heads, of `size` elements each. Each device holds an equal run."""

    name: str  # of the units, for error messages
    units: int
    size: int = 1

    @property
    def length(self) -> int:
        return self.units * self.size

    def runs(self, devices: int) -> list[list[range]]:
        """Gives the runs of units that each device holds. With runs for only one device, the axis is replicated."""
        share = self.units // devices
        return [[range(device * share, (device + 1) * share)] for device in range(devices)]

    def local_units(self, devices: int) -> int:
        """Counts the units that one device holds."""
        return sum(map(len, self.runs(devices)[0]))

    def obstacle(self, devices: int) -> str | None:
        """Says why the axis cannot be divided among so many devices, if it cannot."""
        if self.units % devices:
            return f"its {self.units:,} {self.name} do not divide by {devices}"
        return None


@dataclass(frozen=True, kw_only=True)
class KVHeadAxis(ShardAxis):
    """KV heads. A device holds those that its query heads read, and repeats a head if its groups would be uneven."""

    query_heads: int

    def runs(self, devices: int) -> list[list[range]]:
        local_heads = self.query_heads // devices
        group = self.query_heads // self.units
        runs = []
        for device in range(devices):
            readers = range(device * local_heads, (device + 1) * local_heads, math.gcd(group, local_heads))
            runs.append([range(head // group, head // group + 1) for head in readers])
        return runs

    def obstacle(self, devices: int) -> str | None:
        return None


@dataclass(frozen=True, kw_only=True)
class ValueHeadAxis(ShardAxis):
    """A delta net's value heads. Head j reads key head j mod `key_heads`, so it goes to that key head's device."""

    key_heads: int

    def runs(self, devices: int) -> list[list[range]]:
        if devices == 1:
            return [[range(self.units)]]
        share = self.key_heads // devices
        runs = []
        for device in range(devices):
            starts = range(device * share, self.units, self.key_heads)
            runs.append([range(start, start + share) for start in starts])
        return runs

    def obstacle(self, devices: int) -> str | None:
        if self.units % self.key_heads:
            return f"its {self.units} {self.name} do not divide among {self.key_heads} key heads"
        return None


class VocabularyAxis(ShardAxis):
    """The tokens of an embedding or an LM head, which is replicated if they do not divide."""

    def runs(self, devices: int) -> list[list[range]]:
        return super().runs(1 if self.units % devices else devices)

    def obstacle(self, devices: int) -> str | None:
        return None


class Sharding(NamedTuple):
    """The logical `axes` that lie end to end along one `dimension` of a tensor. With none, it is replicated."""

    axes: tuple[ShardAxis, ...] = ()
    dimension: int = ROWS
    collective: Collective | None = None  # what combines the devices' products


REPLICATED = Sharding()


def by_outputs(*axes: ShardAxis) -> Sharding:
    """Gives each device some rows of a matrix, and so some of the outputs."""
    return Sharding(axes)


def by_inputs(axis: ShardAxis, collective: Collective | None = Collective.SUM) -> Sharding:
    """Gives each device some columns of a matrix, so that its product is a partial sum."""
    return Sharding((axis,), COLUMNS, collective)


def by_vocabulary(tokens: int) -> Sharding:
    """Gives each device some rows of an embedding or an LM head."""
    return Sharding((VocabularyAxis("tokens", tokens),), ROWS, Collective.GATHER)


@functools.lru_cache(maxsize=256)  # a plan asks for every tensor, and most layers are alike
def device_runs(axes: tuple[ShardAxis, ...], start: int, devices: int) -> list[list[range]]:
    """Lays axes end to end from `start` on, and gives each device's runs of elements, with neighbours merged."""
    merged: list[list[range]] = [[] for _ in axes[0].runs(devices)]
    for axis in axes:
        for runs, unit_runs in zip(merged, axis.runs(devices), strict=True):
            for units in unit_runs:
                first = start + units.start * axis.size
                if runs and runs[-1].stop == first:
                    first = runs.pop().start
                runs.append(range(first, start + units.stop * axis.size))
        start += axis.length
    return merged
