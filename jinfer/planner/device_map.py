"""Which devices hold each sublayer of a model."""

from dataclasses import dataclass
from functools import cached_property

from jinfer.devices.devices import DeviceGroup
from jinfer.models.decoder import EMBEDDING as EMBEDDING


@dataclass(frozen=True)
class DeviceMap:
    """The group of devices for each sublayer, numbered as in `models.decoder`. The sampler runs with the head."""

    embedding: DeviceGroup
    sublayers: tuple[DeviceGroup, ...]  # each layer's mixer, then its feed-forward sublayer
    head: DeviceGroup

    @classmethod
    def on(cls, group: DeviceGroup, layers: int) -> "DeviceMap":
        """Puts a whole model on one group."""
        return cls(group, (group,) * 2 * layers, group)

    @property
    def groups(self) -> list[DeviceGroup]:
        return list(self.sublayers_by_group)

    @cached_property
    def sublayers_by_group(self) -> dict[DeviceGroup, list[int]]:
        found: dict[DeviceGroup, list[int]] = {}
        for sublayer, group in enumerate([self.embedding, *self.sublayers, self.head], EMBEDDING):
            found.setdefault(group, []).append(sublayer)
        return found

    def group_of(self, sublayer: int) -> DeviceGroup:
        return (self.embedding, *self.sublayers, self.head)[sublayer - EMBEDDING]
