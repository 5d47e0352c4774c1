"""Makes the memory plan, as a pure function of the headers, the machine and the options.

What the user left unset gives way in this order: the context, an MTP block that they did not ask for, and then experts
or layers, which move to the host. What they set is kept, or refused with the shortfall.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from jinfer.devices.devices import Machine
from jinfer.errors import RequestError
from jinfer.models.arch.registry import model_spec
from jinfer.models.draft.drafters import DraftFile
from jinfer.models.vision import Projector
from jinfer.options.devices import DEFAULT_DEVICES, DeviceOptions
from jinfer.options.drafts import DraftOptions
from jinfer.options.engine import EngineOptions
from jinfer.planner.advice import advice
from jinfer.planner.budget import usable_bytes
from jinfer.planner.candidate import Candidate
from jinfer.planner.device_map_builder import DeviceMapBuilder
from jinfer.planner.footprint import WEIGHTS
from jinfer.planner.inputs import PlanInputs
from jinfer.planner.plan import MIB, NO_DRAFTS, Plan
from jinfer.planner.sizes import Sizes
from jinfer.weights.header import Header


def make_plan(
    header: Header,
    machine: Machine,
    options: EngineOptions,
    drafts: DraftOptions = NO_DRAFTS,
    drafters: Sequence[DraftFile] = (),
    devices: DeviceOptions = DEFAULT_DEVICES,
    projector: Projector | None = None,
) -> Plan:
    """Returns the best plan that fits, or raises RequestError with the shortfall and the flags that would help."""
    sizes = Sizes.of_model(model_spec(header))
    files = {file: Sizes.of_drafter(file) for file in drafters if drafts.spec_draft_n_max != 0}
    inputs = PlanInputs(header, sizes, machine, options, drafts, files, devices, projector)
    candidates = _candidates(inputs, allow_offload=True)
    fitting = [candidate for candidate in candidates if not candidate.shortfalls]
    if not fitting:
        raise _refusal(inputs, min(candidates, key=_shortfall))
    best = fitting[0]
    if best.offloads_more or best.largest_plan.context < inputs.contexts[-1]:
        best = max(fitting, key=lambda candidate: (-_host_weight_bytes(candidate), candidate.largest_plan.context))
    return replace(best.largest_plan, notes=(*best.builder.notes, *_notes(inputs, best)))


def _candidates(inputs: PlanInputs, allow_offload: bool) -> list[Candidate]:
    """Returns a candidate for each pipeline. While none fits, it drops an optional drafter, and then offloads."""
    candidates = list(_pipelines(inputs))
    if inputs.may_drop_drafter and all(map(_shortfall, candidates)):
        candidates = list(_pipelines(replace(inputs, drafters={})))
    if allow_offload and inputs.may_offload and all(map(_shortfall, candidates)):
        candidates = [candidate.offloaded() for candidate in candidates]
    return candidates


def _pipelines(inputs: PlanInputs) -> Iterator[Candidate]:
    """Yields a candidate with all GPUs, and then some without the smallest ones, which may cost more than they hold."""
    builder = DeviceMapBuilder(inputs)
    pipeline = builder.pipeline
    yield Candidate(inputs, builder, pipeline, builder.requested_offload)
    while len(pipeline) > 1 and not builder.shares and inputs.devices.fit and not pipeline[0][0].is_host:
        smallest = min(reversed(pipeline), key=lambda group: usable_bytes(inputs, group[0]))
        pipeline = [group for group in pipeline if group != smallest]
        yield Candidate(inputs, builder, pipeline, builder.requested_offload)


def _shortfall(candidate: Candidate) -> int:
    return sum(candidate.shortfalls.values())


def _host_weight_bytes(candidate: Candidate) -> int:
    return candidate.smallest_plan.usage[candidate.inputs.machine.host].get(WEIGHTS, 0)


def _advice(inputs: PlanInputs, allow_offload: bool) -> str | None:
    return advice(inputs, lambda changed: min(map(_shortfall, _candidates(changed, allow_offload))))


def _notes(inputs: PlanInputs, chosen: Candidate) -> Iterator[str]:
    """Yields a line for each thing that fitting has given up."""
    plan = chosen.largest_plan
    if len(plan.drafters) < len(inputs.drafters):
        yield f"the file's MTP block is not used, since it does not fit beside {inputs.contexts[0]} tokens of context"
    for group in chosen.builder.pipeline:
        if group not in plan.groups and not chosen.builder.shares:
            yield f"{group[0].name} is not used, since it would hold too little"
    if chosen.offloads_more:
        moved = []
        if chosen.offload.experts:
            moved.append(f"the experts of {len(chosen.offload.experts)} layers")
        if chosen.offload.layers:
            moved.append(f"{chosen.offload.layers} whole layers")
        remedy = _advice(inputs, allow_offload=False) or "use a smaller file or more GPUs"
        yield (
            f"{' and '.join(moved)} of {plan.config.layers} do not fit on the GPUs, so they stay in host memory "
            f"({_host_weight_bytes(chosen) // MIB:,} MiB), and every token waits for the much slower CPU to run them; "
            f"to avoid that, {remedy}"
        )


def _refusal(inputs: PlanInputs, nearest: Candidate) -> RequestError:
    causes = [
        f"on {memory.name}: {math.ceil(shortfall / MIB):,} MiB are lacking, with {memory.free_bytes // MIB:,} MiB free"
        for memory, shortfall in nearest.shortfalls.items()
    ]
    remedy = _advice(inputs, allow_offload=True) or "use a smaller file, or more memory"
    if nearest.offloads_more and inputs.machine.host not in nearest.shortfalls:
        remedy += ", or run on the CPU alone with -ngl 0"
    return RequestError(f"a context of {inputs.contexts[0]:,} tokens does not fit {'; nor '.join(causes)}; {remedy}")
