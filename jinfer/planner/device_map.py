"""Which devices hold each block of a model."""

import re
from dataclasses import dataclass
from functools import cached_property

from jinfer.devices.devices import DeviceGroup

EMBEDDING = -1
_IN_A_LAYER = re.compile(r"blk\.(\d{1,9})\.(ffn_|hc_ffn_|post_attention_norm)?")


def block_of(name: str, layers: int) -> int:
    """A tensor's block. Layer i has 2i and 2i + 1; the embedding comes before them, and the head after."""
    if match := _IN_A_LAYER.match(name):
        return min(2 * int(match[1]) + bool(match[2]), 2 * layers)
    return 2 * layers if name.startswith("output") else EMBEDDING


@dataclass(frozen=True)
class DeviceMap:
    """The sampler lies with the head."""

    embedding: DeviceGroup
    sublayers: tuple[DeviceGroup, ...]  # each layer's mixer, then its feed-forward block
    head: DeviceGroup

    @classmethod
    def on(cls, group: DeviceGroup, layers: int) -> "DeviceMap":
        return cls(group, (group,) * 2 * layers, group)

    @property
    def groups(self) -> list[DeviceGroup]:
        return list(self.sublayers_by_group)

    @cached_property
    def sublayers_by_group(self) -> dict[DeviceGroup, list[int]]:
        """They are numbered as by `block_of`."""
        found: dict[DeviceGroup, list[int]] = {}
        for block, group in enumerate([self.embedding, *self.sublayers, self.head], EMBEDDING):
            found.setdefault(group, []).append(block)
        return found

    def group_of(self, tensor_name: str) -> DeviceGroup:
        return (*self.sublayers, self.head, self.embedding)[block_of(tensor_name, len(self.sublayers) // 2)]
