"""Finds the flags that would make a model fit. Each is tried on the planner, so only those that help are named."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from jinfer.errors import RequestError
from jinfer.models.vision import Projector, read_projector
from jinfer.planner.inputs import PlanInputs
from jinfer.planner.plan import NO_DRAFTS

Change = Callable[[PlanInputs], PlanInputs]
# In tokens, these are about the least that anyone would use.
_SHORT_CONTEXT = 512
_SMALL_STEP = 64
_SMALL_IMAGE = 256


def advice(inputs: PlanInputs, shortfall: Callable[[PlanInputs], int]) -> str | None:
    """Names the flags of which any one is enough, or else those that are enough together. Returns None if none are."""
    current = shortfall(inputs)

    def shortfall_after(*changes: Change) -> int:
        try:
            changed = inputs
            for change in changes:
                changed = change(changed)
            return shortfall(changed)
        except RequestError:  # For example, heads of an odd size cannot have a quantized KV cache.
            return current

    changes = dict(_changes(inputs))
    remaining = {flag: shortfall_after(change) for flag, change in changes.items()}
    sufficient = [flag for flag in changes if not remaining[flag]]
    if sufficient:
        return ", or ".join(sufficient)
    helpful = [flag for flag in changes if remaining[flag] < current]
    if helpful and not shortfall_after(*(changes[flag] for flag in helpful)):
        return f"do several of these: {', '.join(helpful)}"
    return None


def _changes(inputs: PlanInputs) -> Iterator[tuple[str, Change]]:
    """Yields each flag that the user might change, with a change that goes as far as is sensible."""
    options = inputs.options
    devices = inputs.devices
    if inputs.contexts[0] > _SHORT_CONTEXT:
        is_set = options.ctx_size is not None or not devices.fit
        yield "lower -c" if is_set else "lower --fit-ctx", _set_engine(ctx_size=_SHORT_CONTEXT)
    smaller = "q4_0" if {options.cache_type_k, options.cache_type_v} <= {"q8_0", "q4_0"} else "q8_0"
    yield f"set -ctk and -ctv to {smaller}", _set_engine(cache_type_k=smaller, cache_type_v=smaller)
    yield "lower -np", _set_engine(parallel=1)
    yield "lower -ub", _set_engine(ubatch_size=min(options.ubatch_size, _SMALL_STEP))
    yield "lower --fit-target", _set_engine(fit_target=0)
    if options.cache_ram:
        yield "lower --cache-ram", _set_engine(cache_ram=0)
    if options.checkpoint_ram:
        yield "lower --checkpoint-ram", _set_engine(checkpoint_ram=0)
    if inputs.drafters and not inputs.may_drop_drafter:
        yield "set --spec-type to none", lambda inputs: replace(inputs, drafters={}, drafts=NO_DRAFTS)
    if inputs.projector:
        yield from _projector_changes(inputs, inputs.projector)
    if not devices.fit:
        yield "set --fit to on", _set_devices(fit=True)
    if inputs.machine.devices:
        yield from _placement_changes(inputs)


def _projector_changes(inputs: PlanInputs, projector: Projector) -> Iterator[tuple[str, Change]]:
    def shrink(inputs: PlanInputs) -> PlanInputs:
        return replace(inputs, projector=read_projector(projector.header, inputs.header, None, _SMALL_IMAGE))

    yield "lower --image-max-tokens", shrink
    yield "use --no-mmproj-offload", _set_engine(mmproj_offload=False)
    flag = "leave out --mmproj" if inputs.options.mmproj else "use --no-mmproj"
    yield flag, lambda inputs: replace(inputs, projector=None)


def _placement_changes(inputs: PlanInputs) -> Iterator[tuple[str, Change]]:
    devices = inputs.devices
    if devices.tensor_split:
        yield "leave out -ts", _set_devices(tensor_split=())
    if devices.split_mode == "tensor":
        yield "use -sm layer", _set_devices(split_mode="layer")
    if devices.override_tensor:
        yield "change -ot", _set_devices(override_tensor=())
    if devices.spec_draft_device:
        yield "change -devd", _set_devices(spec_draft_device=())
    if not inputs.may_offload:  # Otherwise fitting does these by itself.
        if inputs.sizes.config.experts and not devices.cpu_moe:
            yield "raise --n-cpu-moe" if devices.n_cpu_moe else "use --cpu-moe", _set_devices(cpu_moe=True)
        yield "lower -ngl", _set_devices(n_gpu_layers=1)
        if devices.n_gpu_layers:
            yield "leave out -ngl", _set_devices(n_gpu_layers=None)


def _set_engine(**changed: Any) -> Change:
    return lambda inputs: replace(inputs, options=replace(inputs.options, **changed))


def _set_devices(**changed: Any) -> Change:
    return lambda inputs: replace(inputs, devices=replace(inputs.devices, **changed))
