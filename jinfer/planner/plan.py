"""The memory plan: where everything lies and how large it is. `fitting` makes it before anything is allocated."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from jinfer.devices.devices import Device
from jinfer.models.config import TABLE
from jinfer.options.drafts import DraftOptions
from jinfer.planner import footprint
from jinfer.planner.choices import PlanChoices
from jinfer.planner.footprint import DISPLACED, WEIGHTS, DeviceUsage
from jinfer.planner.working_memory import LOGIT_ROWS as LOGIT_ROWS

MIB = 1 << 20
ENOUGH_SNAPSHOTS = 8  # For one conversation, and a side request between its turns.
NO_DRAFTS = DraftOptions(spec_type=())


@dataclass(frozen=True)
class Plan(PlanChoices):
    """The planner's choices, with the memory that they take.

    Sizes are in bytes. Each is the most that its part will take; on the CPU, memory becomes resident with use.
    """

    @cached_property
    def footprints(self) -> dict[Device, DeviceUsage]:
        return footprint.footprints(self)

    @cached_property
    def usage(self) -> dict[Device, dict[str, int]]:
        """The bytes of each part on each device."""
        return footprint.usage(self, self.footprints)

    @property
    def weight_bytes(self) -> int:
        return sum(each.weights for each in self.footprints.values())

    @property
    def table_bytes(self) -> int:
        """The size of an n-gram embedding table. It is read from the file by rows, so no other figure includes it."""
        return self.header.tensors[TABLE].nbytes if self.config.ngrams and TABLE in self.header.tensors else 0

    @property
    def page_bytes(self) -> int:
        """The size of one page of the KV cache, over all layers and devices."""
        return sum(each.page for each in self.footprints.values())

    @property
    def state_bytes(self) -> int:
        """The size of one sequence's recurrent state, over all layers and devices."""
        return sum(each.state for each in self.footprints.values())

    @property
    def parts(self) -> dict[str, int]:
        """The bytes of each part but the weights, over all devices.

        Swapped-out prompts count only if some of the model shares the host's memory with them.
        """
        total: Counter[str] = Counter()
        for parts in self.usage.values():
            total.update(parts)
        if not any(device.is_host for device in self.footprints):
            total[DISPLACED] = 0
        return {name: size for name, size in total.items() if name != WEIGHTS}

    @cached_property
    def memories(self) -> dict[Device, list[Device]]:
        """The devices that share each memory. A GPU has its own, and a host's virtual devices all use its RAM."""
        ram_by_host = {self.machine.host.process: self.machine.host}
        found: dict[Device, list[Device]] = {}
        for device in self.usage:
            memory = ram_by_host.setdefault(device.process, device) if device.is_host else device
            found.setdefault(memory, []).append(device)
        return found

    def total(self, memory: Device) -> int:
        """Returns the bytes that the plan takes of one of its `memories`."""
        return sum(sum(self.usage[device].values()) for device in self.memories[memory])

    def footprints_in(self, memory: Device) -> list[DeviceUsage]:
        return [self.footprints[device] for device in self.memories[memory] if device in self.footprints]

    @property
    def weights_fit(self) -> bool:
        """Whether all weights stay in memory. If not, the system reads the host's from the file as they are needed."""
        return all(self.total(memory) <= memory.free_bytes for memory in self.memories)

    @property
    def warnings(self) -> list[str]:
        """What will be slower than the user may expect, or other than they asked."""
        found = [*self.notes]
        if not self.weights_fit:
            found.append("the weights do not all fit, so they are read from the file as needed")
        if self.state_bytes:
            kept = self.snapshots + self.cache_ram_bytes // self.state_bytes if self.snapshots else 0
            if kept < ENOUGH_SNAPSHOTS:
                found.append(
                    f"there is room for only {kept} snapshots of recurrent state, so prompts may be computed again; "
                    "lower -c, set -ctk and -ctv to q8_0, or raise --checkpoint-ram"
                )
        return found
