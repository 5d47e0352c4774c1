"""Sets up the simulator's environment: the stand-in libraries, a CUDA toolkit that uses them, and a Python.

That Python takes JAX and its CUDA plugin from `scripts/pallas-env`, and the CPU kernels from `scripts/setup`.
"""

import fcntl
import hashlib
import importlib.metadata
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from simulator import SimulatorError

SOURCES = Path(__file__).parent
ROOT = SOURCES.parent
FOLDER = ROOT / ".venv-gpu-sim"
PYTHON = FOLDER / "bin/python"
JINFER = FOLDER / "bin/jinfer"
SITE = Path(sysconfig.get_path("purelib", "venv", {"base": str(FOLDER)}))
TOOLKIT = SITE / "nvidia/cu13"  # where JAX looks for NVIDIA's wheels
OBJECTS = FOLDER / "objects"

JAX_SITE = Path(sysconfig.get_path("purelib"))
NVIDIA_TOOLKIT = JAX_SITE / "nvidia/cu13"
PLUGIN = JAX_SITE / "jax_plugins/xla_cuda13/xla_cuda_plugin.so"


def install() -> None:
    """Brings the environment up to date. A second caller waits for the first."""
    if platform.system() != "Linux":
        raise SimulatorError("the simulator runs only on Linux")
    OBJECTS.mkdir(parents=True, exist_ok=True)
    with (FOLDER / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        ready = FOLDER / "ready"
        state = _state()
        if ready.exists() and ready.read_text() == state:
            return
        print(f"Building the simulator into {FOLDER.name}. This takes a minute or two, once.", file=sys.stderr)
        ready.unlink(missing_ok=True)
        _make_python()
        _make_toolkit()
        _build_libraries()
        ready.write_text(state)


def _state() -> str:
    digest = hashlib.sha256(f"{ROOT} {sys.version} {_processor()} {PLUGIN.stat().st_mtime}".encode())
    for pattern in ("**/*.cc", "**/*.h", "Makefile", "install.py"):
        for source in sorted(SOURCES.glob(pattern)):
            digest.update(source.read_bytes())
    digest.update(str(_installed_jinfer()).encode())
    return digest.hexdigest()


def _processor() -> str:
    """Returns a digest of the processor's features, since the build is for those."""
    features = re.findall(r"(?m)^(?:flags|Features)\s*:.*", Path("/proc/cpuinfo").read_text())
    return hashlib.sha256(str(features[:1]).encode()).hexdigest()[:8]


def _installed_jinfer() -> list[Path]:
    """Returns the entries of jinfer's editable wheel in .venv. The wheel is for any Python 3."""
    for site in ROOT.glob(".venv/lib/python3*/site-packages"):
        for distribution in importlib.metadata.distributions(name="jinfer", path=[str(site)]):
            names = {file.parts[0] for file in distribution.files or ()} - {"..", "__pycache__"}
            return [site / name for name in sorted(names)]
    raise SimulatorError("jinfer is not installed in .venv; run scripts/setup")


def _link(link: Path, target: Path) -> None:
    link.parent.mkdir(parents=True, exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to(target)


def _make_python() -> None:
    for program in FOLDER.glob("bin/python*"):
        program.unlink()
    venv.create(FOLDER, symlinks=True)
    for entry in SITE.iterdir():
        if entry.is_symlink():
            entry.unlink()
    for entry in _installed_jinfer():
        _link(SITE / entry.name, entry)
    (SITE / "simulator.pth").write_text(f"{ROOT}\n{JAX_SITE}\nimport simulator.startup\n")
    JINFER.write_text("from jinfer.cli.main import main\n\nmain()\n")


def _make_toolkit() -> None:
    for name in ("lib", "kernels"):
        (TOOLKIT / name).mkdir(parents=True, exist_ok=True)
    (TOOLKIT.parent / "__init__.py").touch()  # which hides NVIDIA's own package of this name
    _link(TOOLKIT / "nvvm", NVIDIA_TOOLKIT / "nvvm")
    _link(TOOLKIT / "bin/nvlink", NVIDIA_TOOLKIT / "bin/nvlink")
    _link(TOOLKIT / "bin/nvidia-ptxas", NVIDIA_TOOLKIT / "bin/ptxas")
    _link(TOOLKIT / "bin/ptxas", SOURCES / "ptxas")


def _unknown_calls() -> str:
    """Returns C++ that fails the run, for each of NVIDIA's functions that the plugin can name.

    The definitions are weak, so those in driver/ take their places.
    """
    pattern = rb"\0((?:cu|cuda|__cuda|cublas|cudnn|nccl|nvml)[A-Z]\w+)(?=\0)"
    names = sorted({name.decode() for name in re.findall(pattern, PLUGIN.read_bytes())})
    lines = ['#include "driver/run.h"']
    lines.append('static void refuse(const char* name) { sim::fail(std::string(name) + " is not simulated"); }')
    lines += [f'extern "C" [[gnu::weak]] void {name}() {{ refuse("{name}"); }}' for name in names]
    return "\n".join(lines) + "\n"


def _build_libraries() -> None:
    if not shutil.which("make"):
        raise SimulatorError("make was not found; install it (such as with `apt install make`)")
    objects = OBJECTS / _processor()
    objects.mkdir(exist_ok=True)
    unknown_calls = objects / "unknown_calls.cc"
    if not unknown_calls.exists() or unknown_calls.stat().st_mtime < PLUGIN.stat().st_mtime:
        unknown_calls.write_text(_unknown_calls())
    # Make cannot take a path with a space in it, which the checkout's own may have.
    variables = {"OUT": objects, "LIB": TOOLKIT / "lib", "CUDA_INCLUDE": NVIDIA_TOOLKIT / "include"}
    command = ["make", f"-j{len(os.sched_getaffinity(0))}", "--directory", str(SOURCES)]
    command += [f"{name}={os.path.relpath(path, SOURCES)}" for name, path in variables.items()]
    log = FOLDER / "build.log"
    with log.open("w") as output:
        if subprocess.run(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output).returncode:
            raise SimulatorError(f"the build failed; it needs a compiler for C++20, and its output is in {log}")
