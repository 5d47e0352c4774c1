"""`jinfer plan`"""

import json
from dataclasses import dataclass

from jinfer.cli.flags import Parser
from jinfer.options.declare import SWITCH, Group, option
from jinfer.options.drafts import DraftOptions
from jinfer.options.engine import EngineOptions
from jinfer.options.model import ModelOptions


@dataclass(frozen=True)
class Output(Group):
    """Output"""

    json: bool = option(False, SWITCH, "print the plan as JSON, in bytes")


GROUPS = Output, ModelOptions, EngineOptions, DraftOptions


def run(arguments: list[str]) -> None:
    keywords = Parser("plan", "Shows how much memory a model would take, without loading it.", GROUPS).keywords(
        arguments
    )

    from jinfer.engine.loading import plan_for
    from jinfer.placement.plan import MIB

    plan = plan_for(ModelOptions().take(keywords), EngineOptions().take(keywords), DraftOptions().take(keywords))
    parts = {"weights": plan.weight_bytes} | plan.parts
    if Output().take(keywords).json:
        facts = {"device": plan.device.name, "free": plan.device.free_bytes, "ctx_size": plan.context}
        print(json.dumps(facts | {"snapshots": plan.snapshots, "weights_fit": plan.weights_fit, "bytes": parts}))
        return
    print(f"{plan.device.name}: {plan.context:,} tokens for {plan.parallel} sequences, {plan.snapshots} snapshots")
    for name, size in (parts | {"total": sum(parts.values()), "free now": plan.device.free_bytes}).items():
        print(f"  {name:<20}{size / MIB:>10,.0f} MiB")
    for warning in plan.warnings:
        print(f"Note: {warning}.")
