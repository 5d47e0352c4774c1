"""Which flags would help a model that does not fit. Each is tried, so none is named in vain."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from jinfer.errors import RequestError
from jinfer.models.vision import Projector, read_projector
from jinfer.planner.inputs import PlanInputs
from jinfer.planner.plan import NO_DRAFTS

Change = Callable[[PlanInputs], PlanInputs]
_SHORT_CONTEXT, _SMALL_STEP, _SMALL_IMAGE = 512, 64, 256  # about the least that anyone would use


def advice(inputs: PlanInputs, lacking: Callable[[PlanInputs], int]) -> str | None:
    """The flags of which any one is enough; or else those that are enough together; or None."""

    def left_by(*changes: Change) -> int:
        try:
            return lacking(functools.reduce(lambda inputs, change: change(inputs), changes, inputs))
        except RequestError:  # such as a quantized cache for heads of an odd size
            return now

    now, changes = lacking(inputs), dict(_changes(inputs))
    left = {flag: left_by(change) for flag, change in changes.items()}
    if enough := [flag for flag in changes if not left[flag]]:
        return ", or ".join(enough)
    helpful = [flag for flag in changes if left[flag] < now]
    if helpful and not left_by(*(changes[flag] for flag in helpful)):
        return f"do several of these: {', '.join(helpful)}"
    return None


def _changes(inputs: PlanInputs) -> Iterator[tuple[str, Change]]:
    """What the user might do, each as far as it goes."""
    options, devices, context = inputs.options, inputs.devices, inputs.contexts[0]
    if context > _SHORT_CONTEXT:
        is_set = options.ctx_size is not None or not devices.fit
        yield "lower -c" if is_set else "lower --fit-ctx", _engine(ctx_size=_SHORT_CONTEXT)
    smaller = "q4_0" if {options.cache_type_k, options.cache_type_v} <= {"q8_0", "q4_0"} else "q8_0"
    yield f"set -ctk and -ctv to {smaller}", _engine(cache_type_k=smaller, cache_type_v=smaller)
    yield "lower -np", _engine(parallel=1)
    yield "lower -ub", _engine(ubatch_size=min(options.ubatch_size, _SMALL_STEP))
    yield "lower --fit-target", _engine(fit_target=0)
    if options.cache_ram:
        yield "lower --cache-ram", _engine(cache_ram=0)
    if options.checkpoint_ram:
        yield "lower --checkpoint-ram", _engine(checkpoint_ram=0)
    if inputs.drafters and not inputs.may_drop_drafter:
        yield "set --spec-type to none", lambda inputs: replace(inputs, drafters={}, drafts=NO_DRAFTS)
    if inputs.projector:
        yield from _for_projector(inputs, inputs.projector)
    if not devices.fit:
        yield "set --fit to on", _devices(fit=True)
    if inputs.machine.devices:
        yield from _moves(inputs)


def _for_projector(inputs: PlanInputs, projector: Projector) -> Iterator[tuple[str, Change]]:
    def shrink(inputs: PlanInputs) -> PlanInputs:
        return replace(inputs, projector=read_projector(projector.header, inputs.header, None, _SMALL_IMAGE))

    yield "lower --image-max-tokens", shrink
    yield "use --no-mmproj-offload", _engine(mmproj_offload=False)
    way = "leave out --mmproj" if inputs.options.mmproj else "use --no-mmproj"
    yield way, lambda inputs: replace(inputs, projector=None)


def _moves(inputs: PlanInputs) -> Iterator[tuple[str, Change]]:
    devices = inputs.devices
    if devices.tensor_split:
        yield "leave out -ts", _devices(tensor_split=())
    if devices.split_mode == "tensor":
        yield "use -sm layer", _devices(split_mode="layer")
    if devices.override_tensor:
        yield "change -ot", _devices(override_tensor=())
    if devices.spec_draft_device:
        yield "change -devd", _devices(spec_draft_device=())
    if not inputs.may_offload:  # or else fitting does these itself
        if inputs.sizes.config.experts and not devices.cpu_moe:
            yield "raise --n-cpu-moe" if devices.n_cpu_moe else "use --cpu-moe", _devices(cpu_moe=True)
        yield "lower -ngl", _devices(n_gpu_layers=1)
        if devices.n_gpu_layers:
            yield "leave out -ngl", _devices(n_gpu_layers=None)


def _engine(**changed: Any) -> Change:
    return lambda inputs: replace(inputs, options=replace(inputs.options, **changed))


def _devices(**changed: Any) -> Change:
    return lambda inputs: replace(inputs, devices=replace(inputs.devices, **changed))
