"""All that a plan is a function of."""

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
        """Those that the plan may have."""
        size, trained = self.options.ctx_size, min(self.sizes.config.context_length, MAX_CONTEXT)
        most = size or trained
        return range(min(most, self.options.fit_ctx) if size is None and self.devices.fit else most, most + 1)

    @property
    def may_offload(self) -> bool:
        """Whether the user has left it open what lies on the host."""
        d = self.devices
        by_hand = d.n_gpu_layers is not None or d.cpu_moe or d.n_cpu_moe is not None or d.override_tensor
        return d.fit and not by_hand and not all(device.is_host for device in self.machine.devices)

    @property
    def may_drop_drafter(self) -> bool:
        """Whether there is an MTP block in use that the user did not ask for."""
        asked = self.drafts.spec_type or self.drafts.spec_draft_model or self.devices.spec_draft_device
        return bool(self.drafters) and self.devices.fit and not asked and self.devices.spec_draft_ngl is None
