"""Tiny models in Q8_0, with heads of sizes that have kernels, and with matrices that two GPUs can share."""

from unittest import mock

from benchmarks.gpu.whole import kernel_sized
from jinfer.hub.convert import convert
from tests import tiny, tiny_drafters


def sizes_for(architecture):
    sizes = kernel_sized(architecture) | {"intermediate_size": 192}
    if "num_experts" in tiny.MODELS[architecture]:
        sizes |= {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
    return sizes


def write_model(folder, architecture):
    convert(tiny.write_checkpoint(folder, architecture, **sizes_for(architecture)), folder / "model.gguf", "q8_0")
    return folder / "model.gguf"


def drafting_models_in(folder):
    """Returns a function from one of `tiny_drafters.NAMES` to a file."""
    file_named = tiny_drafters.files_in(folder)
    configs = {name: config | sizes_for(name) for name, config in tiny.MODELS.items()}

    def make(name):
        with mock.patch.dict(tiny.MODELS, configs):
            return file_named(name, "q8_0")

    return make
