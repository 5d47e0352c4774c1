"""`scripts/gpu-sim`: its arguments, its counts, its signals and its dry mode."""

import json
import signal
import subprocess

import pytest

from tests.simulator import programs
from tests.simulator.support import SCRIPT

OUT_OF_MEMORY = 2


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["61", "--help"], "'61' is not a GPU"),
        (["86,", "--help"], "'' is not a GPU"),
        (["86:0", "--help"], "'86:0' is not a GPU"),
        ([",".join(["86"] * 9), "--help"], "at most 8 GPUs"),
        (["--counts", "/nowhere/counts.json", "86", "--help"], "--counts needs a file in a folder that exists"),
        ([], "the following arguments are required"),
        (["86", "no-such-command"], "jinfer: error: unknown command"),
    ],
)
def test_bad_arguments_get_an_error(simulator, arguments, complaint):
    done = simulator.run(*arguments)
    assert done.returncode == 2
    assert complaint in done.stderr
    assert "Traceback" not in done.stderr


def test_jinfer_sees_the_gpus(simulator):
    listed = simulator.run("86,75:4096", "serve", "--list-devices").stdout
    assert "CUDA0: Simulated RTX 3090" in listed
    assert "CUDA1: Simulated RTX 2080 Ti" in listed
    assert "4096 MiB" in listed


@pytest.mark.parametrize(("flags", "result"), [([], 7), (["--dry"], 0)])
def test_counts_are_the_same_whether_or_not_the_kernels_run(simulator, tmp_path, flags, result):
    file = tmp_path / "counts.json"
    assert simulator.call("86", programs.add_one, 1000, 7, flags=[*flags, "--counts", file]) == result
    counts = json.loads(file.read_text())
    assert counts["kernels"] == 7
    assert counts["copies"] == 2
    assert counts["bytes_to_gpu"] == counts["bytes_to_host"] == 4000


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_signal_is_passed_on_and_the_counts_are_written(simulator, tmp_path, number):
    file = tmp_path / "counts.json"
    code = "from tests.simulator.driver import *; import time; run_alone(''); print(flush=True); time.sleep(60)"
    command = [SCRIPT, "--counts", file, "--python", "86", "-c", code]
    with subprocess.Popen(command, env=simulator.environment, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(number)
        assert process.wait(30) == 128 + number
    assert json.loads(file.read_text())["kernels_by_name"] == {"test": 1}


def test_collectives_sum_and_gather(simulator):
    rows = [[1, 2], [30, 40], [500, 600]]
    sums, gathered, counts = simulator.call("86,86,86", programs.sum_and_gather, rows)
    assert sums == [[531, 642]] * 3
    assert gathered == [rows] * 3
    assert counts["all_reduces"] == counts["all_gathers"] == 1


def test_a_pool_keeps_memory_only_up_to_its_release_threshold(simulator):
    assert simulator.call("86:1024", programs.fill_memory, 512) == [(0, 0), (0, 512 << 20)]


def test_a_gpu_runs_out_of_memory(simulator):
    assert simulator.call("86:1024", programs.fill_memory, 1024) == [(OUT_OF_MEMORY, 0)] * 2
