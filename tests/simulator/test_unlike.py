"""GPUs of different architectures in one process."""

import jax
import numpy as np
import pytest

import jinfer
from benchmarks.gpu.whole import GREEDY
from jinfer.devices.devices import find_machine, jax_device
from tests import tiny_vision
from tests.multimodal.images import data_url, noise, saved

SIZES = {"ctx_size": 128, "ubatch_size": 32}
PROMPT = np.random.default_rng(0).integers(256, size=45).tolist()  # two chunks of a prefill
ROUNDING = 0.05  # of a typical row of logits, as in `scripts/gpu-check`


def observe(model, **options):
    """Gives what a model does with the prompt, and with an image if it has a projector, and where it ran."""
    with jinfer.LLM(model, **SIZES, **options) as llm:
        reply = llm.generate(PROMPT, max_tokens=12, **GREEDY)
        seen = {
            "logits": np.asarray(llm.logits(PROMPT)).tolist(),
            "tokens": reply.token_ids,
            "accepted": reply.timings.draft_n_accepted,
            "devices": [device.name for group in llm.plan.groups for device in group],
            "fallbacks": llm._engine.model.fallbacks,
        }
        llm.sleep()
        seen["tokens after waking"] = llm.generate(PROMPT, max_tokens=12, **GREEDY).token_ids
        if llm.plan.projector:
            image = {"type": "image_url", "image_url": {"url": data_url(saved(noise()))}}
            reply = llm.chat([{"role": "user", "content": [image]}], max_tokens=1, logprobs=5, **GREEDY)
            seen["image's log-probability"] = reply.logprobs[0].logprob
            seen["projector"] = llm.plan.projector_device.name
    return seen


@pytest.fixture
def agrees_with_reference(monkeypatch):
    def check(seen, model, **options):
        monkeypatch.setenv("JINFER_KERNELS", "reference")
        wanted = observe(model, device="CPU", spec_type="none", **options)
        errors = np.linalg.norm(np.subtract(seen["logits"], wanted["logits"]), axis=1)
        distance = np.median(errors / np.linalg.norm(wanted["logits"], axis=1))
        print(f"distance from the reference: {distance:.4f}")
        assert not seen["fallbacks"]
        assert distance < ROUNDING
        assert seen["tokens"] == seen["tokens after waking"] == wanted["tokens"]
        return wanted

    return check


@pytest.mark.slow
@pytest.mark.parametrize("gpus", ["86,75", "86,89"])
def test_a_layer_split_gives_the_references_logits(gpus, simulator, model_file, agrees_with_reference):
    model = model_file("dense")
    seen = simulator.call(gpus, observe, model, tensor_split="1,1", spec_type="none")
    assert seen["devices"] == ["CUDA0", "CUDA1"]
    agrees_with_reference(seen, model)


@pytest.mark.slow
@pytest.mark.parametrize("gpus", ["86,75", "86,89"])
def test_a_draft_model_runs_on_the_other_gpu(gpus, simulator, model_file, agrees_with_reference):
    model = model_file("dense")
    draft = {"spec_draft_model": str(model_file("small-dense")), "spec_type": "draft-simple"}
    seen = simulator.call(gpus, observe, model, device="CUDA0", spec_draft_device="CUDA1", spec_draft_n_max=3, **draft)
    assert seen["devices"] == ["CUDA0", "CUDA1"]
    assert seen["accepted"] > 0
    agrees_with_reference(seen, model)


@pytest.mark.slow
def test_a_draft_model_runs_beside_tensor_parallel_gpus(simulator, model_file, agrees_with_reference):
    model = model_file("moe")
    draft = {"spec_draft_model": str(model_file("small-dense")), "spec_type": "draft-simple", "spec_draft_n_max": 3}
    places = {"device": "CUDA0,CUDA1", "split_mode": "tensor", "spec_draft_device": "CUDA2"}
    seen = simulator.call("86,86,75", observe, model, **places, **draft)
    assert seen["devices"] == ["CUDA0", "CUDA1", "CUDA2"]
    assert seen["accepted"] > 0
    agrees_with_reference(seen, model)


@pytest.mark.slow
def test_the_projector_runs_on_the_second_architecture(
    simulator, model_file, tmp_path, vision_files, agrees_with_reference
):
    model = tiny_vision.with_markers(model_file("dense"), tmp_path / "sighted.gguf")
    projector = {"mmproj": str(vision_files(type="q8_0")[1]), "image_max_tokens": 16}
    seen = simulator.call("86,75", observe, model, device="CUDA1,CUDA0", spec_type="none", **projector)
    assert seen["projector"] == "CUDA1"
    wanted = agrees_with_reference(seen, model, **projector)
    assert seen["image's log-probability"] == pytest.approx(wanted["image's log-probability"], abs=0.1)


def call_host_from_each_gpu():
    """Flash-Next reads its n-grams' embeddings in this way."""
    program = jax.jit(lambda x: 2 * jax.pure_callback(np.flip, x, x))
    gpus = map(jax_device, find_machine().devices)
    return [program(jax.device_put(np.arange(3.0), gpu)).tolist() for gpu in gpus]


def test_a_program_calls_the_host_from_either_architecture(simulator):
    assert simulator.call("86,75", call_host_from_each_gpu) == [[4, 2, 0], [4, 2, 0]]


@pytest.mark.slow
def test_the_second_gpu_runs_alone(simulator, model_file, agrees_with_reference):
    model = model_file("dense")
    seen = simulator.call("86,75", observe, model, device="CUDA1", spec_type="none")
    assert seen["devices"] == ["CUDA1"]
    agrees_with_reference(seen, model)


@pytest.mark.parametrize(
    ("gpus", "devices", "refusal"),
    [
        ("86,75", "CUDA0,CUDA1", "differ in architecture; use -sm layer"),
        ("89,86,86", "CUDA1,CUDA2", "put these first in CUDA_VISIBLE_DEVICES"),
    ],
)
def test_tensor_parallelism_is_refused_in_one_line(gpus, devices, refusal, simulator, model_file):
    done = simulator.run(gpus, "chat", "-m", model_file("moe"), "-dev", devices, "-sm", "tensor", "-p", "a")
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert refusal in done.stderr.splitlines()[-1]
