"""The command: its verdicts, its report and its status, with a stand-in for the program that works the GPUs."""

import pytest

from jinfer.cli import doctor
from jinfer.doctor import runner
from jinfer.errors import JinferError, RequestError

# FAULTS maps a test and its devices to what happens instead of a pass.
STAND_IN = """
import json, os, time
from jinfer.backends.isolation import serve
def task(argument):
    test, devices, *_ = json.loads(argument)
    if fault := FAULTS.get(" ".join([test, *devices])):
        return eval(fault)
    if test == "survey":
        return {"labels": {f"CUDA{n}": f"CUDA{n} (PCI 0{n}:00.0)" for n in range(3)}}
    return {"summary": "fine", "architecture": str(devices == ["CUDA2"])}
serve(task)
"""
WRONG = "{'error': 'a wrong bit', 'wrong': True}"


@pytest.fixture
def examine(tmp_path, monkeypatch, capsys):
    """Gives the report, and the error that makes the status 1."""

    def run(*arguments, faults=None):
        if faults is not None:
            (tmp_path / "gpus.py").write_text(f"FAULTS = {faults!r}{STAND_IN}")
            monkeypatch.syspath_prepend(tmp_path)
            monkeypatch.setattr(runner, "WORKER_MODULE", "gpus")
        monkeypatch.chdir(tmp_path)
        monkeypatch.delenv("NCCL_P2P_DISABLE", raising=False)
        try:
            failure = doctor.run(["--seconds", "0", *arguments])
        except RequestError:
            raise
        except JinferError as error:
            failure = str(error)
        report = (tmp_path / "jinfer-doctor.txt").read_text()
        assert capsys.readouterr().out.startswith(report)
        return report, failure

    return run


@pytest.mark.slow
def test_this_machine_is_good_and_its_report_holds_no_secret(examine, monkeypatch):
    monkeypatch.setenv("HOME", "/home/ann")
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_cuda_data_dir=/home/ann/cuda")
    for name in ("HF_TOKEN", "LLAMA_API_KEY", "JAX_COORDINATOR_ADDRESS"):
        monkeypatch.setenv(name, "secret")
    report, failure = examine("--device", "none", "--memory", "1")
    assert failure is None and report.count("passed: ") == 5 and "CPU: good" in report and " jaxlib " in report
    assert "=~/cuda" in report and "secret" not in report and "/ann" not in report


@pytest.mark.slow
def test_an_unknown_device_is_refused_before_a_report_is_overwritten(examine, tmp_path):
    with pytest.raises(RequestError, match="there is no device CUDA9"):
        examine("--device", "CUDA9")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_crash_or_a_hang_costs_only_its_own_test(examine, monkeypatch):
    monkeypatch.setattr(runner, "GRACE_SECONDS", 2)
    report, failure = examine(faults={"memory CUDA0": "os.abort()", "arithmetic CUDA1": "time.sleep(99)"})
    assert failure == "CUDA0 (PCI 00:00.0): suspect; CUDA1 (PCI 01:00.0): suspect"
    assert "memory      FAILED: its process ended with status -6" in report and "FAILED: it took over 2 s" in report
    assert report.count("passed: ") == 5 + 3 * 6 - 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("faults", "failure", "said"),
    [
        ({}, None, "sums over CUDA0 and CUDA1  passed"),
        ({"memory CUDA1": WRONG, "kernels CUDA1": WRONG}, "CUDA1 (PCI 01:00.0): bad", "in the test of memory,"),
        ({"kernels CUDA2": WRONG}, "CUDA2 (PCI 02:00.0): software", "probably a bug"),
        ({"start CUDA0": "{'skipped': 'no plugin'}"}, "CUDA0 (PCI 00:00.0): untested", "no plugin\n\nCUDA1"),
        ({"memory CPU": WRONG}, "CPU: bad", "good: no fault was found; but the host, which checks its results, is bad"),
        ({"survey": "os.abort()"}, "The GPUs: untested", "they cannot be listed: its process ended with status -6"),
        (
            {"copies CUDA2 CUDA0": WRONG},
            "CUDA0 (PCI 00:00.0): bad link; CUDA2 (PCI 02:00.0): bad link",
            "it works alone, but the copies from CUDA2 to CUDA0 fail\n",
        ),
        (
            {"sums CUDA0 CUDA1": f"{{'summary': ''}} if os.getenv('NCCL_P2P_DISABLE') else {WRONG}"},
            "CUDA0 (PCI 00:00.0): bad link; CUDA1 (PCI 01:00.0): bad link",
            "fail; NCCL_P2P_DISABLE=1 cures that",
        ),
    ],
)
def test_the_verdict_blames_only_what_failed(examine, faults, failure, said):
    report, found = examine(faults=faults)
    assert found == failure and said in report
