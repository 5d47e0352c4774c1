"""The check of the links between GPUs, on virtual devices and with a stand-in for each way to fail."""

import logging
import os
from unittest import mock

import jax
import numpy as np
import pytest

import jinfer
from jinfer.devices import all_reduce_check, link, transfers
from jinfer.devices.devices import Device
from jinfer.errors import JinferError

A, B, C = (Device(f"CPU{n}", False, 0, address=f"0000:0{n}:00.0") for n in range(3))  # taken for GPUs
# Only the large sum fails, as on boards where small messages get through.
STAND_IN = """
import os, time
from jinfer.backends.isolation import serve
def task(name):
    if int(name.split()[-1]) < 10_000 or os.environ.get("NCCL_P2P_DISABLE") == os.environ["CURE"]:
        return {}
    return eval(os.environ["FAULT"])
serve(task)
"""


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    monkeypatch.setattr(link, "_checked", set())
    monkeypatch.setattr(transfers, "_broken", set())
    with mock.patch.dict(os.environ):
        os.environ.pop("NCCL_P2P_DISABLE", None)
        yield


@pytest.fixture
def board(tmp_path, monkeypatch):
    (tmp_path / "board.py").write_text(STAND_IN)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(link, "CHECK_MODULE", "board")
    return lambda fault, cure: os.environ.update(FAULT=fault, CURE=cure)


@pytest.mark.slow
def test_a_good_link_is_checked_once_in_a_process_of_its_own(monkeypatch, caplog):
    run = mock.Mock(wraps=link.run_apart)
    monkeypatch.setattr(link, "run_apart", run)
    os.environ["GGML_CUDA_ALLREDUCE"] = "internal"
    with caplog.at_level(logging.INFO, "jinfer"):
        link.check_links([(A, B), (C,)])
    link.check_links([(A, B)])
    assert run.call_count == 1 and "NCCL_P2P_DISABLE" not in os.environ
    assert "GGML_CUDA_ALLREDUCE has no effect" in caplog.text


def test_the_check_notices_a_wrong_sum_and_a_missing_gpu(monkeypatch):
    assert all_reduce_check.check("cpu 4 100") == {}
    assert all_reduce_check.check("cpu 5 100") == {"error": "its process finds 4 of the 5 devices"}
    psum = jax.lax.psum
    monkeypatch.setattr("jax.lax.psum", lambda x, axis: psum(x, axis) * (jax.lax.axis_index(axis) != 3))
    assert all_reduce_check.check("cpu 4 100") == {"error": "100 of 400 sums are wrong"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("{'error': 'sums are wrong'}", "sums are wrong"),
        ("os._exit(139)", "status 139"),
        ("time.sleep(99)", "over 3 s"),
    ],
)
def test_a_link_that_fails_goes_through_the_host(board, monkeypatch, caplog, fault, cause):
    board(fault, cure="1")
    monkeypatch.setattr(link, "CHECK_SECONDS", 3 if "sleep" in fault else 60)
    link.check_links([(A, B)])
    assert os.environ["NCCL_P2P_DISABLE"] == "1" and cause in caplog.text and "PCI 0000:01:00.0" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(("setting", "cure"), [(None, "none"), ("0", "1")])
def test_if_that_fails_too_or_is_forbidden_tensor_parallelism_is_refused(board, setting, cure):
    board("os._exit(3)", cure)
    os.environ.update({"NCCL_P2P_DISABLE": setting} if setting else {})
    with pytest.raises(JinferError, match=f"NCCL_P2P_DISABLE={setting or 1} its process ended .*; use -sm layer"):
        link.check_links([(A, B)])
    assert os.environ.get("NCCL_P2P_DISABLE") == setting


def test_unlike_gpus_are_refused_without_a_check(monkeypatch):
    monkeypatch.setattr(
        link, "jax_device", lambda device: mock.Mock(compute_capability="7.5" if device == A else "8.6")
    )
    with pytest.raises(JinferError, match="differ in architecture; use -sm layer"):
        link.check_links([(A, B)])


def test_gpus_of_a_further_client_are_refused_without_a_check(monkeypatch):
    monkeypatch.setattr(link, "jax_device", lambda device: mock.Mock(compute_capability="8.6"))
    with pytest.raises(JinferError, match="put these first in CUDA_VISIBLE_DEVICES"):
        link.check_links([(A, B)])


def break_link(monkeypatch, source, target, fault):
    """Passes each array that `jax.device_put` takes straight from one device to the other through `fault`."""
    honest = jax.device_put

    def carry(leaf):
        is_direct = isinstance(leaf, jax.Array) and leaf.devices() == {jax.devices()[source]}
        return fault(np.asarray(leaf)) if is_direct else leaf

    def device_put(tree, place=None):
        if getattr(place, "device_set", {place}) == {jax.devices()[target]}:
            tree = jax.tree.map(carry, tree)
        return honest(tree, place)

    monkeypatch.setattr(jax, "device_put", device_put)


def lose_large(values):
    return values * (values.size < 10_000)


def fail(values):
    raise jax.errors.JaxRuntimeError("INTERNAL: peer access is not supported")


@pytest.mark.parametrize(("fault", "cause"), [(lose_large, "values wrong"), (fail, "peer access is not supported")])
def test_only_the_pair_with_a_broken_link_copies_through_the_host(monkeypatch, caplog, fault, cause):
    break_link(monkeypatch, 2, 0, fault)
    link.check_links([(A,), (B,)])
    assert not caplog.text
    link.check_links([(A,), (B,), (C,)])
    (warning,) = caplog.messages
    assert warning.startswith("a copy from CPU2 (PCI 0000:02:00.0) to CPU0") and cause in warning
    assert link.try_copies(C, A) is None
    break_link(monkeypatch, 1, 0, fault)
    assert cause in link.try_copies(B, A)


def test_a_pipeline_over_a_broken_link_gives_one_devices_logits(monkeypatch, tiny_file):
    def logits(device):
        with jinfer.LLM(tiny_file("qwen3"), device=device, ctx_size=64) as llm:
            return np.asarray(llm.logits([5, 106, 207]))

    wanted = logits("CPU0")
    break_link(monkeypatch, 0, 1, np.negative)  # each row stays in its place, since padding may hold NaN
    assert not np.array_equal(logits("CPU0,CPU1"), wanted)
    link.check_links([(A,), (B,)])
    np.testing.assert_array_equal(logits("CPU0,CPU1"), wanted)


def test_a_copy_that_is_wrong_through_the_host_too_is_refused(monkeypatch):
    honest = link._round_trip
    monkeypatch.setattr(link, "_round_trip", lambda *arguments: lose_large(honest(*arguments)))
    with pytest.raises(JinferError, match="values wrong, even through host memory"):
        link.check_links([(A,), (B,)])
