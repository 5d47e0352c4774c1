"""The set-up script, and the package outside the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from jinfer.backends import cpu

ROOT = Path(__file__).parents[2]


@pytest.fixture
def checkout(tmp_path):
    for folder in ("scripts", "jinfer", "pallas_kernels"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    return tmp_path


@pytest.mark.parametrize(("variable", "message"), [("CXX", "no C++ compiler"), ("PYTHON", "Python 3.11 or later")])
def test_a_missing_tool_is_one_line(checkout, variable, message):
    environment = os.environ | {variable: "/nowhere/tool"}
    done = subprocess.run([checkout / "scripts/jinfer", "--help"], env=environment, capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.count("\n") == 1 and message in done.stderr
    assert not (checkout / ".venv").exists()


def set_up(checkout, driver, newest, **variables):
    """Runs the script with Pythons up to 3.`newest`, which only note what they are asked to do."""
    if not driver and Path("/proc/driver/nvidia").exists():
        pytest.skip("this machine has a driver")
    tools = checkout / "tools"
    tools.mkdir()
    for name in ("python3", "python3.14", "python3.13", "python3.12", "python3.11", "python"):
        minor = newest if name == "python3.12" else 11
        (tools / name).write_text(
            f'#!/bin/sh\ncase "$1 $2" in\n-c*"(3, 12)"*) [ {minor} = 12 ];;\n'
            '"-m venv") mkdir -p .venv/bin; cp "$0" .venv/bin/python;;\n'
            f'*) echo {name} "$@" >>calls;;\nesac\n'
        )
    (tools / "nvidia-smi").write_text(f"#!/bin/sh\nexit {int(not driver)}\n")
    for tool in tools.iterdir():
        tool.chmod(0o755)
    environment = {"PATH": f"{tools}:{os.environ['PATH']}", "HOME": str(checkout), **variables}
    return subprocess.run([checkout / "scripts/setup", "dev"], env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("driver", "newest", "platforms", "python", "install"),
    [
        (False, 12, "", "python3", ".[dev]"),
        (True, 12, "", "python3.12", ".[cuda,dev]"),
        (True, 12, "cpu", "python3.12", ".[cuda,dev]"),
        (True, 11, "cpu", "python3", ".[dev]"),
    ],
)
def test_a_driver_brings_the_cuda_extra_and_a_newer_python(checkout, driver, newest, platforms, python, install):
    set_up(checkout, driver, newest, JAX_PLATFORMS=platforms)
    assert (checkout / "calls").read_text().endswith(f"{python} -m pip install --no-input --editable {install}\n")


def test_a_driver_without_a_newer_python_is_refused(checkout):
    done = set_up(checkout, driver=True, newest=11)
    assert done.returncode == 1 and done.stderr.count("\n") == 1
    assert "Python 3.12 or later" in done.stderr and "JAX_PLATFORMS=cpu" in done.stderr
    assert not (checkout / ".venv").exists()


@pytest.mark.slow
def test_a_wheel_runs_outside_the_checkout(tmp_path, tiny_file, llm):
    """Its kernels are not optimised, which builds four times as fast and must sample the same tokens."""
    launcher = tmp_path / "unoptimised"
    launcher.write_text('#!/bin/sh\nexec "$@" -O0\n')
    launcher.chmod(0o755)
    one_level = f"--config-settings=cmake.define.JINFER_ONLY_LEVEL={cpu.levels()[0]}"
    build = [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", one_level, "-w", tmp_path, ROOT]
    subprocess.run(build, env=os.environ | {"CMAKE_CXX_COMPILER_LAUNCHER": str(launcher)}, check=True)
    (wheel,) = tmp_path.glob("jinfer-*-py3-none-*.whl")
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    # Without `site`, the checkout's editable installation is out of sight.
    search = os.pathsep.join([str(tmp_path / "site"), *(path for path in sys.path if path.endswith("site-packages"))])
    code = "import jinfer as j, sys; print(j.__file__, j.LLM(sys.argv[1]).generate('a', temp=0, n_predict=5).token_ids)"
    command = [sys.executable, "-S", "-c", code, tiny_file("qwen3", "q8_0")]
    users = os.environ | {"PYTHONPATH": search, "XLA_FLAGS": ""}
    out = subprocess.check_output(command, env=users, cwd=tmp_path, text=True)
    assert out == f"{tmp_path}/site/jinfer/__init__.py {llm.generate('a', temp=0, n_predict=5).token_ids}\n"
