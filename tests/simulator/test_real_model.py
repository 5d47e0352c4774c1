"""A real model answers through the Pallas kernels, and the 27B's shapes are counted."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import synthetic
from tests.conftest import SMOLLM

pytestmark = pytest.mark.slow

QUESTION = ["chat", "-hf", SMOLLM, "--temp", "0", "-n", "8", "-p", "What is the capital of France?"]


@pytest.mark.parametrize("gpu", ["75", "86"])
def test_smollm_gives_the_answer_of_the_cpu(simulator, tmp_path, gpu):
    command = [Path(sys.executable).with_name("jinfer"), *QUESTION, "--device", "CPU"]
    on_cpu = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Paris" in on_cpu.stdout
    # The user's own cache folder has the model.
    file = tmp_path / "counts.json"
    done = simulator.run("--counts", file, gpu, *QUESTION, JINFER_CACHE=os.environ.get("JINFER_CACHE", ""))
    assert done.returncode == 0, done.stderr
    # The eighth token is a near-tie between ending and going on, on which the CPU's kernels and its reference differ.
    assert done.stdout.partition(".")[:2] == on_cpu.stdout.partition(".")[:2]
    assert "plain-JAX reference" not in done.stderr
    assert "failed its check" not in done.stderr
    launched = json.loads(file.read_text())["command"]["kernels_by_name"]
    assert launched["matmul_prefill_mosaic_gpu_kernel"] > 0
    assert launched["attend_tensor_cores_mosaic_gpu_kernel"] > 0


def test_a_dry_run_counts_the_27b(simulator, tmp_path):
    path = tmp_path / "27B.gguf"
    file = tmp_path / "counts.json"
    synthetic.write_hollow(path, "27B", "Q8_0", layers=4)
    flags = ["-c", "4096", "-np", "1", "--spec-type", "none", "--no-warmup", "--ignore-eos", "-n", "8", "-p", "Hi"]
    done = simulator.run("--dry", "--counts", file, "86", "chat", "-m", path, *flags)
    assert done.returncode == 0, done.stderr
    assert "plain-JAX reference" not in done.stderr
    counts = json.loads(file.read_text())["command"]
    assert counts["graph_launches"] >= 8
    assert counts["bytes_to_gpu"] > 0.9 * path.stat().st_size
    assert counts["memory"][0]["peak_bytes_in_use"] > 0.9 * path.stat().st_size
