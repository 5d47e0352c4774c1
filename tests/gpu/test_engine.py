"""Whole models on the interpreted kernels, and the check that comes before their first use."""

import dataclasses
import logging
import os
import time
from unittest import mock

import jax
import numpy as np
import pytest

import jinfer
from benchmarks.gpu import whole
from jinfer import loading
from jinfer.backends import trials
from jinfer.backends.base import ReferenceBackend
from jinfer.backends.isolation import run_apart
from jinfer.backends.pallas import self_check
from jinfer.backends.pallas.backend import PallasBackend
from jinfer.backends.pallas.catalogue import Kernel
from jinfer.backends.registry import choose_backend
from jinfer.devices.devices import Device, Machine
from pallas_kernels.attention import Split
from pallas_kernels.target import Target
from pallas_kernels.threads import arithmetic
from tests import levels, tiny

AMPERE = levels.backend_named("ampere")
CHECKED = AMPERE.name, AMPERE.target


@pytest.fixture(scope="module", autouse=True)
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JINFER_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module", autouse=True)
def quick_compiling():
    """These programs are compiled for longer than they run."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


def take_the_cpu_for_a_gpu(monkeypatch, backend):
    gpu = Device("CPU0", False, 1 << 32, backend)
    machine = Machine((gpu,), Device("CPU", True, 1 << 32))
    monkeypatch.setattr(loading, "find_machine", lambda _: machine)


def pretend(backend, monkeypatch):
    """The engine takes the CPU for a GPU, so each step is dispatched before the last is read."""
    take_the_cpu_for_a_gpu(monkeypatch, backend)

    def choose(*arguments):
        found = choose_backend(*arguments)
        return backend if levels.is_pallas(found) else found

    monkeypatch.setattr("jinfer.executor.weights.choose_backend", choose)


@pytest.mark.parametrize("gpu", levels.TARGETS)
def test_a_hybrid_moe_matches_the_reference(gpu, tmp_path, monkeypatch, caplog):
    pretend(levels.backend_named(gpu), monkeypatch)
    if gpu == "turing":  # whose kernels differ only in `mma`
        monkeypatch.setattr(self_check, "prove", lambda kernels, *_: frozenset(kernels))
    with caplog.at_level(logging.INFO, "jinfer"):
        assert "error" not in whole.check_tiny(tmp_path, "qwen35moe")
    assert "matmul Q8_0: Pallas, with tensor cores" in caplog.messages
    for operation in ("matmul F32", "attention 64 2 f16 f16", "delta-net 32 4", "experts"):
        assert any(line.startswith(f"{operation}: ") and "Pallas" in line for line in caplog.messages)


def test_a_mixture_without_a_shared_expert_matches_the_reference(tmp_path, monkeypatch):
    pretend(AMPERE, monkeypatch)
    monkeypatch.setattr(self_check, "prove", lambda kernels, *_: frozenset(kernels))
    monkeypatch.setitem(tiny.MODELS, "qwen3moe", tiny.MODELS["qwen3moe"] | {"num_hidden_layers": 1})
    assert "error" not in whole.check_tiny(tmp_path, "qwen3moe")


def test_a_hybrid_with_mtp_gives_the_same_tokens_with_drafts_and_without(tmp_path, monkeypatch):
    pretend(dataclasses.replace(AMPERE, target=dataclasses.replace(AMPERE.target, attention_parts=4)), monkeypatch)
    monkeypatch.setitem(
        tiny.MODELS, "qwen35", tiny.MODELS["qwen35"] | {"num_hidden_layers": 2, "full_attention_interval": 2}
    )
    monkeypatch.setattr(self_check, "prove", lambda kernels, *_: frozenset(kernels))
    assert "error" not in whole.check_drafts(tmp_path, "hybrid-mtp", tokens=7, ubatch_size=4, warmup=False)


def test_a_quantized_hybrid_has_the_same_bits_when_cut_batched_cached_or_decoded(tmp_path, monkeypatch):
    pretend(levels.with_few_parts(AMPERE, stripe=1), monkeypatch)
    monkeypatch.setattr(self_check, "prove", lambda kernels, *_: frozenset(kernels))
    two_layers = {"num_hidden_layers": 2, "full_attention_interval": 2}
    monkeypatch.setitem(tiny.MODELS, "qwen35moe", tiny.MODELS["qwen35moe"] | two_layers)
    path = whole.tiny_model(tmp_path, "qwen35moe")
    prompt = np.random.default_rng(0).integers(256, size=94).tolist()
    sampling = {"temperature": 0, "ignore_eos": True, "logprobs": 100}
    with jinfer.LLM(path, ctx_size=256, parallel=2, ubatch_size=98, spec_type="none", warmup=False) as llm:
        decoded = llm.generate(prompt, max_tokens=5, **sampling)  # its last tokens lie in another page and part
        longer = prompt + decoded.token_ids[:-1]
        cached = llm.generate(longer, max_tokens=1, **sampling)
        at_once = llm.generate(longer, max_tokens=1, cache_prompt=False, **sampling)
        # The two prompts do not fit in one step.
        _, cut = llm.generate([prompt[:-38:-1], longer], max_tokens=1, cache_prompt=False, **sampling)
    assert 0 < cached.timings.cache_n < len(longer) - 1
    assert at_once.logprobs == cut.logprobs == cached.logprobs == decoded.logprobs[-1:]


def test_attentions_trial_sees_another_order_of_sums_in_decoding(monkeypatch):
    def of(*arguments):
        split = right(*arguments)
        return split._replace(stripe=1) if split.slot_parts == 1 else split

    right = Split.of
    monkeypatch.setattr(Split, "of", of)
    result = trials.compare(Kernel.named("tensor-core attention 64 1 f16 f16 sparse 4"), AMPERE)
    assert result == {"error": "a row's bits depend on the rows beside it"}


def test_closing_frees_the_weights(tmp_path, monkeypatch):
    monkeypatch.setenv("JINFER_KERNELS", "reference")
    take_the_cpu_for_a_gpu(monkeypatch, ReferenceBackend())
    with jinfer.LLM(whole.tiny_model(tmp_path, "llama"), ctx_size=64, parallel=1, spec_type="none") as llm:
        weights = llm._engine.model.params.embedding.data
        assert not weights.is_deleted()
    assert weights.is_deleted()


def test_kernels_that_are_wrong_or_abort_are_replaced_by_the_reference(tmp_path, monkeypatch, caplog):
    code = """
import os
from jinfer.backends.pallas import attention
from pallas_kernels import gemv
gemv.dot_bytes = lambda a, b, c: c
attention.attend_f32 = lambda *_: os.abort()
"""
    (tmp_path / "sitecustomize.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("JINFER_CACHE", str(tmp_path / "cache"))
    # In this process the broken kernels would fail the test, if they were used.
    monkeypatch.setattr("jinfer.backends.pallas.matmul.gemv", None)
    monkeypatch.setattr("jinfer.backends.pallas.attention.attend_f32", None)
    path = whole.tiny_model(tmp_path, "qwen3")
    prompt = list(range(40))
    loaded = jinfer.load(path)
    assert loaded.fallbacks == ["matmul Q8_0", "attention 64 2 f32 f32"]
    assert "the kernel 'matmul Q8_0' failed its check and is not used: a row is" in caplog.text
    assert "'attention 64 2 f32 f32' failed its check and is not used: its process ended" in caplog.text
    assert "plain-JAX reference, which is slow: matmul Q8_0" in caplog.text
    monkeypatch.setenv("JINFER_KERNELS", "reference")
    reference = jinfer.load(path)
    np.testing.assert_allclose(
        loaded.apply(loaded.params, prompt), reference.apply(reference.params, prompt), atol=1e-4
    )


def test_a_pass_is_remembered_for_one_gpu_and_version(monkeypatch):
    asked = []

    def run(module, names, *_):
        asked.extend(names)
        return [(name, {"error": "out of memory"} if "Q5_0" in name else {}) for name in names]

    monkeypatch.setattr(self_check, "run_apart", run)
    good, bad = kernels = [Kernel.named("tensor-core matmul Q4_1"), Kernel.named("matmul Q5_0")]
    assert self_check.prove(kernels, *CHECKED) == self_check.prove(kernels, *CHECKED) == {good}
    assert sorted(asked) == [str(bad), str(bad), str(good)]
    monkeypatch.setattr("jax.__version__", "99")
    self_check.prove([good], *CHECKED)
    assert asked[3:] == [str(good)]


@pytest.mark.parametrize("package", ["jinfer.ops", "jinfer.backends", "pallas_kernels"])
def test_a_pass_is_forgotten_when_a_kernel_or_a_reference_changes(package, tmp_path, monkeypatch):
    run = mock.Mock(side_effect=lambda module, names, *_: [(name, {}) for name in names])
    monkeypatch.setattr(self_check, "run_apart", run)
    monkeypatch.setattr(f"{package}.__path__", [str(tmp_path)])
    for source in ("before", "after"):
        (tmp_path / "op.py").write_text(source)
        run.reset_mock()
        self_check.prove([Kernel.named("experts")], *CHECKED)
        assert any(call.args[1] == ["experts"] for call in run.call_args_list)


@pytest.mark.parametrize(
    ("name", "module", "function"),
    [
        ("tensor-core matmul Q5_1", "staging", "fma"),
        ("attention 64 1 f16 q4_0", "attention.f32", "fma"),
        ("tensor-core attention 64 5 bf16 q8_0", "attention.softmax", "fma"),
        ("delta-net 32 2", "delta_net", "fma"),
        ("indexer 32 8 f16", "attention.indexer", "maximum"),
    ],
)
def test_a_trial_sees_one_wrong_instruction(name, module, function, monkeypatch):
    right = getattr(arithmetic, function)
    monkeypatch.setattr(f"pallas_kernels.{module}.{function}", lambda a, b, *c: right(a, *c, b) if c else right(-a, b))
    # No other test has these tiles, so that none shares a traced kernel with this one.
    backend = dataclasses.replace(AMPERE, target=dataclasses.replace(AMPERE.target, few_depth=2))
    assert "away from the reference" in trials.compare(Kernel.named(name), backend)["error"]


def test_tasks_go_on_past_every_kind_of_failure(tmp_path, monkeypatch):
    code = """
import os, sys, time
from jinfer.backends.isolation import serve
def abort():
    print("LLVM ERROR: Cannot select", file=sys.stderr, flush=True)
    os._exit(134)
tasks = {"good": lambda: print("noise", end="") or {"n": 1}, "raises": lambda: 1 / 0, "aborts": abort}
serve(lambda name: tasks.get(name, lambda: time.sleep(600))())
"""
    (tmp_path / "tasks.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    names = ["raises", "good", "aborts", "hangs", "good"]
    assert [result for _, result in run_apart("tasks", names, 20, os.environ)] == [
        {"error": "ZeroDivisionError: division by zero"},
        {"n": 1},
        {"error": "its process ended with status 134: LLVM ERROR: Cannot select"},
        {"error": "it took over 20 s"},
        {"n": 1},
    ]
    assert "skipped" in dict(run_apart("tasks", ["hangs"], 20, os.environ, time.monotonic() + 1))["hangs"]


@pytest.mark.parametrize(
    "name",
    [
        "tensor-core matmul IQ3_XXS",
        "tensor-core attention 64 3 q4_0 bf16",
        "delta-net 32 4",
        "experts",
        "indexer 32 4 f16",
    ],
)
def test_mosaic_lowers_what_is_interpreted(name):
    """Machine code is for `scripts/gpu-check --compile-only`, which needs NVIDIA's compiler."""
    function, arguments = trials.trial(Kernel.named(name), PallasBackend(target=Target()))
    assert "mosaic_gpu" in jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
