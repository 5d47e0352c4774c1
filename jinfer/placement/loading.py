"""Carries out a plan: each weight goes to the site of its block."""

import jax

from jinfer.models.model import Model, load_model
from jinfer.options.model import ModelOptions
from jinfer.placement.layout import Group
from jinfer.placement.plan import Plan
from jinfer.placement.site import Site


def load_planned(plan: Plan, options: ModelOptions) -> tuple[Model, dict[Group, Site]]:
    model = load_model(plan.header, options, plan.kv_types, plan.drafters)
    site = Site(jax.local_devices()[:1], model.backend, model.prefill_backend, model.skips_padding)
    return model, {plan.layout.head: site}
