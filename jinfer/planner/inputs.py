"""The planner's inputs, and what they leave open for fitting to decide."""

from dataclasses import dataclass

from jinfer.devices.devices import Machine
from jinfer.models.draft.drafters import DraftFile
from jinfer.models.vision import Projector
from jinfer.options.declare import MAX_CONTEXT
from jinfer.options.devices import DeviceOptions
from jinfer.options.drafts import DraftOptions
from jinfer.options.engine import EngineOptions
from jinfer.planner.sizes import Sizes
from jinfer.weights.header import Header


@dataclass(frozen=True, eq=False)
class PlanInputs:
    """Everything that a plan depends on."""

    header: Header
    sizes: Sizes
    machine: Machine
    options: EngineOptions
    drafts: DraftOptions
    drafters: dict[DraftFile, Sizes]
    devices: DeviceOptions
    projector: Projector | None

    @property
    def contexts(self) -> range:
        """The context sizes that the plan may have. There is only one, unless fitting may shrink the context."""
        largest = self.options.ctx_size or min(self.sizes.config.context_length, MAX_CONTEXT)
        may_shrink = self.options.ctx_size is None and self.devices.fit
        smallest = min(largest, self.options.fit_ctx) if may_shrink else largest
        return range(smallest, largest + 1)

    @property
    def may_offload(self) -> bool:
        """Whether fitting may move layers or experts to the host, since the user has placed none by hand."""
        devices = self.devices
        has_counts = devices.n_gpu_layers is not None or devices.n_cpu_moe is not None
        is_manual = has_counts or devices.cpu_moe or devices.override_tensor
        has_gpus = any(not device.is_host for device in self.machine.devices)
        return devices.fit and has_gpus and not is_manual

    @property
    def may_drop_drafter(self) -> bool:
        """Whether fitting may drop an MTP block that is in use, since the user did not ask for it."""
        asked = self.drafts.spec_type or self.drafts.spec_draft_model or self.devices.spec_draft_device
        return bool(self.drafters) and self.devices.fit and not asked and self.devices.spec_draft_ngl is None
