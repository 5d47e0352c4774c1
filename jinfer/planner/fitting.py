"""Makes the plan: a pure function of the headers, the machine and the options.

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
from jinfer.options.devices import NO_CHOICE, DeviceOptions
from jinfer.options.drafts import DraftOptions
from jinfer.options.engine import EngineOptions
from jinfer.planner.advice import advice
from jinfer.planner.budget import usable_bytes
from jinfer.planner.candidate import Candidate
from jinfer.planner.device_map_builder import Arrangement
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
    devices: DeviceOptions = NO_CHOICE,
    projector: Projector | None = None,
) -> Plan:
    sizes = Sizes.of_model(model_spec(header))
    files = {file: Sizes.of_drafter(file) for file in drafters if drafts.spec_draft_n_max != 0}
    inputs = PlanInputs(header, sizes, machine, options, drafts, files, devices, projector)
    candidates = _candidates(inputs, offloads=True)
    if not (fitting := [candidate for candidate in candidates if not candidate.shortfalls]):
        raise _refusal(inputs, min(candidates, key=_lacking))
    best = fitting[0]
    if best.offload != best.arrangement.offload or best.grown.context < inputs.contexts[-1]:
        best = max(fitting, key=lambda candidate: (-_on_host(candidate), candidate.grown.context))
    return replace(best.grown, notes=(*best.arrangement.notes, *_notes(inputs, best)))


def _candidates(inputs: PlanInputs, offloads: bool) -> list[Candidate]:
    """Those of the first concession under which any fits, or else of the last."""
    candidates = list(_chains(inputs))
    if inputs.may_drop_drafter and all(map(_lacking, candidates)):
        candidates = list(_chains(replace(inputs, drafters={})))
    if offloads and inputs.may_offload and all(map(_lacking, candidates)):
        candidates = [candidate.offloaded() for candidate in candidates]
    return candidates


def _chains(inputs: PlanInputs) -> Iterator[Candidate]:
    """With all the GPUs, and then without the smallest ones, which may cost more than they hold."""
    arrangement = Arrangement(inputs)
    chain = arrangement.chain
    yield Candidate(inputs, arrangement, chain, arrangement.offload)
    while len(chain) > 1 and not arrangement.shares and inputs.devices.fit and not chain[0][0].is_host:
        smallest = min(reversed(chain), key=lambda group: usable_bytes(inputs, group[0]))
        chain = [group for group in chain if group != smallest]
        yield Candidate(inputs, arrangement, chain, arrangement.offload)


def _lacking(candidate: Candidate) -> int:
    return sum(candidate.shortfalls.values())


def _on_host(candidate: Candidate) -> int:
    return candidate.least.usage[candidate.inputs.machine.host].get(WEIGHTS, 0)


def _advice(inputs: PlanInputs, offloads: bool) -> str | None:
    return advice(inputs, lambda changed: min(map(_lacking, _candidates(changed, offloads))))


def _notes(inputs: PlanInputs, chosen: Candidate) -> Iterator[str]:
    plan, (layers, experts) = chosen.grown, chosen.offload
    if len(plan.drafters) < len(inputs.drafters):
        yield f"the file's MTP block is not used, since it does not fit beside {inputs.contexts[0]} tokens of context"
    for group in chosen.arrangement.chain:
        if group not in plan.groups and not chosen.arrangement.shares:
            yield f"{group[0].name} is not used, since it would hold too little"
    if chosen.offload != chosen.arrangement.offload:
        moved = [f"the experts of {len(experts)} layers"] * bool(experts) + [f"{layers} whole layers"] * bool(layers)
        yield (
            f"{' and '.join(moved)} of {plan.config.layers} do not fit on the GPUs, so they stay in host memory "
            f"({_on_host(chosen) // MIB:,} MiB), and every token waits for the much slower CPU to run them; "
            f"to avoid that, {_advice(inputs, offloads=False) or 'use a smaller file or more gpus'}"
        )


def _refusal(inputs: PlanInputs, nearest: Candidate) -> RequestError:
    places = [
        f"on {memory.name}: {math.ceil(lacking / MIB):,} MiB are lacking, with {memory.free_bytes // MIB:,} MiB free"
        for memory, lacking in nearest.shortfalls.items()
    ]
    way_out = _advice(inputs, offloads=True) or "use a smaller file, or more memory"
    if nearest.offload != nearest.arrangement.offload and inputs.machine.host not in nearest.shortfalls:
        way_out += ", or run on the CPU alone with -ngl 0"
    return RequestError(f"a context of {inputs.contexts[0]:,} tokens does not fit {'; nor '.join(places)}; {way_out}")
