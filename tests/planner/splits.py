"""A model's logits from one program on a mesh, without the cost of an engine."""

import numpy as np

from jinfer.executor.weights import load_planned
from jinfer.loading import plan_for
from jinfer.models.decoder import forward
from jinfer.ops.batch import Chunk, pack
from jinfer.options.devices import DeviceOptions
from jinfer.options.drafts import DraftOptions
from jinfer.options.engine import EngineOptions
from jinfer.options.model import ModelOptions


def over(count):
    return {"device": ",".join(f"CPU{index}" for index in range(count)), "split_mode": "tensor"}


def loaded(path, types=("f32", "f32"), **options):
    settings = ModelOptions(model=str(path), threads=1)
    sizes = EngineOptions(ctx_size=128, parallel=1, ctx_checkpoints=0, cache_type_k=types[0], cache_type_v=types[1])
    plan = plan_for(settings, sizes, DraftOptions(spec_type=()).take(options), DeviceOptions().take(options))
    return *load_planned(plan, settings), plan


def logits_of(path, tokens, types=("f32", "f32"), **options):
    model, meshes, plan = loaded(path, types, **options)
    ((group, mesh),) = meshes.items()

    def logits(params, batch):
        trace, _ = forward(params, mesh.backend.reserve(plan.cache_shapes(group)), batch)
        return params.head(trace.hidden, batch.rows)

    arguments = model.params, pack([Chunk(tokens, 0, range(plan.pages))], len(tokens), 1, plan.pages, mesh.backend)
    return np.asarray(mesh.compile(logits, *arguments).run(*arguments))


def distances(found, wanted):
    """Of each row, as a share of its length."""
    return np.linalg.norm(found - wanted, axis=1) / np.linalg.norm(wanted, axis=1)
