"""Runs jinfer on simulated GPUs. `scripts/gpu-sim` starts this."""

import argparse
import json
import os
import signal
import sys
import tempfile
from pathlib import Path
from typing import Any

from simulator import SimulatorError, install
from simulator.counts import read_counts
from simulator.gpus import GPU, GPUS, parse_gpus
from simulator.process import run_to_end

FAULT_STATUS = 70  # as in driver/run.cc

XLA_FLAGS = (
    # Autotuning times kernels, which means nothing here.
    "--xla_gpu_autotune_level=0",
    # Linking the parts of a module would drop their PTX.
    "--xla_gpu_force_compilation_parallelism=1",
    # cuBLAS and CUB come as machine code, so XLA must write its own matmuls and sorts.
    f"--xla_gpu_gemm_rewrite_size_threshold={1 << 60}",
    "--xla_gpu_enable_cub_radix_sort=false",
)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("gpu-sim", description="Runs `jinfer ARGS` on simulated GPUs.", allow_abbrev=False)
    parser.add_argument("--counts", metavar="FILE", type=Path, help="write the run's totals here, as JSON")
    parser.add_argument("--dry", action="store_true", help="count the kernels without executing them")
    parser.add_argument("--python", action="store_true", help="run `python ARGS` in place of jinfer")
    models = ", ".join(f"{name} ({gpu.model})" for name, gpu in GPUS.items())
    parser.add_argument("gpus", metavar="GPUS", help=f"such as 86,75, or 86:8192 for 8192 MiB; there are {models}")
    parser.add_argument("command", metavar="ARGS", nargs=argparse.REMAINDER, help="as for jinfer")
    return parser.parse_args()


def environment_for(gpus: list[GPU], run: Path, dry: bool) -> dict[str, str]:
    def before_own(name: str, value: str, separator: str) -> str:
        return separator.join(filter(None, [value, os.environ.get(name)]))

    xla_flags = " ".join([f"--xla_gpu_cuda_data_dir='{install.TOOLKIT}'", *XLA_FLAGS])
    return os.environ | {
        "GPU_SIM_GPUS": "\n".join(gpu.for_driver() for gpu in gpus),
        "GPU_SIM_RUN": str(run),
        "GPU_SIM_DRY_CHILD_OF": str(os.getpid()) if dry else "",
        "CUDA_ROOT": str(install.TOOLKIT),
        "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1",  # of the versions of libraries that are not there
        "LD_LIBRARY_PATH": before_own("LD_LIBRARY_PATH", str(install.TOOLKIT / "lib"), ":"),
        "PATH": before_own("PATH", str(install.TOOLKIT / "bin"), ":"),
        # Each process would otherwise compile JAX's Python anew, wherever its bytecode cannot be kept beside it.
        "PYTHONPYCACHEPREFIX": str(install.FOLDER / "bytecode"),
        "PYTHONDONTWRITEBYTECODE": "",
        "XLA_FLAGS": before_own("XLA_FLAGS", xla_flags, " "),
    }


def write_counts(file: Path, counts: dict[str, Any]) -> None:
    try:
        file.write_text(json.dumps(counts, indent=2) + "\n")
    except OSError as error:
        raise SimulatorError(f"the counts cannot be written to {file}: {error.strerror}") from None


def simulate(arguments: argparse.Namespace) -> int:
    gpus = parse_gpus(arguments.gpus)
    if arguments.counts and (arguments.counts.is_dir() or not arguments.counts.parent.is_dir()):
        raise SimulatorError(f"--counts needs a file in a folder that exists, not {arguments.counts}")
    install.install()
    program = [str(install.PYTHON)] if arguments.python else [str(install.PYTHON), str(install.JINFER)]
    with tempfile.TemporaryDirectory(prefix="gpu-sim-", ignore_cleanup_errors=True) as folder:
        run = Path(folder)
        process, status = run_to_end([*program, *arguments.command], environment_for(gpus, run, arguments.dry))
        if arguments.counts:
            write_counts(arguments.counts, read_counts(run, process, len(gpus)))
        # jinfer survives a fault in a process that checks a kernel, but the run must not pass for a good one.
        if (run / "faults").exists():
            print(f"gpu-sim: error: {(run / 'faults').read_text().splitlines()[0]}", file=sys.stderr)
            return FAULT_STATUS
    return status


if __name__ == "__main__":
    try:
        sys.exit(simulate(parse_arguments()))
    except (SimulatorError, OSError) as error:
        print(f"gpu-sim: error: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
