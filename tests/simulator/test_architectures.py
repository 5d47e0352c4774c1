"""Each tiny architecture, in each placement, against the reference."""

import numpy as np
import pytest

import jinfer
from tests.simulator import model_files, models

ARCHITECTURES = "llama", "qwen2", "qwen3", "qwen3moe", "qwen35", "qwen35moe", "qwen4exp"
WITH_EXPERTS = "qwen3moe", "qwen35moe", "qwen4exp"
# The GPUs, the options, and the devices that must hold a part of the model.
PLACEMENTS = {
    "75": ("75", {}, {"CUDA0"}),
    "86": ("86", {}, {"CUDA0"}),
    "86,75 by layers": ("86,75", {"split_mode": "layer", "tensor_split": (1, 1)}, {"CUDA0", "CUDA1"}),
    "86,86 by tensors": ("86,86", {"split_mode": "tensor"}, {"CUDA0", "CUDA1"}),
    "86 with --cpu-moe": ("86", {"cpu_moe": True}, {"CUDA0", "CPU"}),
}
IN_CI = {("qwen35moe", "86,86 by tensors"), ("llama", "86,75 by layers")}
PROMPT = np.random.default_rng(0).integers(256, size=45).tolist()


def cases():
    for architecture in ARCHITECTURES:
        for placement, (_, options, _) in PLACEMENTS.items():
            if "cpu_moe" not in options or architecture in WITH_EXPERTS:
                marks = () if (architecture, placement) in IN_CI else pytest.mark.slow
                yield pytest.param(architecture, placement, marks=marks)


@pytest.mark.parametrize(("architecture", "placement"), list(cases()))
def test_logits_are_the_references(simulator, tmp_path, monkeypatch, architecture, placement):
    gpus, options, devices = PLACEMENTS[placement]
    path = model_files.write_model(tmp_path, architecture)
    run = simulator.call(gpus, models.prefill_and_decode, path, PROMPT, **options)
    assert run.fallbacks == []
    assert run.devices >= devices
    assert (run.counts["all_reduces"] > 0) == (options.get("split_mode") == "tensor")

    monkeypatch.setenv("JINFER_KERNELS", "reference")
    with jinfer.LLM(path, ctx_size=256, parallel=1, spec_type="none", device="CPU", warmup=False) as llm:
        logits = np.asarray(llm.logits(PROMPT + run.tokens[:-1]))
    # A near-tie between experts may fall either way, so it is the typical row that counts. 8-bit inputs cost 2%.
    prefill = logits[: len(PROMPT)]
    assert np.median(np.linalg.norm(run.prefill_logits - prefill, axis=1) / np.linalg.norm(prefill, axis=1)) < 0.05
    decoding = logits[len(PROMPT) - 1 :]
    logprobs = decoding[range(len(decoding)), run.tokens] - np.logaddexp.reduce(decoding, axis=1)
    assert np.median(np.abs(logprobs - run.logprobs)) < 0.1
