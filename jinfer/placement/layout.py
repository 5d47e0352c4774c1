"""Which devices hold each block of a model."""

from dataclasses import dataclass

from jinfer.placement.devices import Device

Group = tuple[Device, ...]  # devices that run a block together; several make a tensor split


@dataclass(frozen=True)
class Layout:
    """The sampler lies with the head."""

    embedding: Group
    blocks: tuple[Group, ...]  # each layer's mixer, then its feed-forward block
    head: Group

    @classmethod
    def on(cls, group: Group, layers: int) -> "Layout":
        return cls(group, (group,) * 2 * layers, group)

    @property
    def groups(self) -> list[Group]:
        return list(dict.fromkeys([self.embedding, *self.blocks, self.head]))
