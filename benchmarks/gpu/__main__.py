"""Checks and times the GPU kernels on a GPU, or compiles them for GPUs that are not there."""

import argparse
import os
import re
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.gpu import lists
from benchmarks.gpu.gpus import GPUS
from benchmarks.gpu.report import Report
from benchmarks.gpu.schedule import Job, run_jobs
from jinfer.backends.base import usable_processors
from jinfer.backends.isolation import Result, run_apart

SECONDS = 440  # for all that runs on a GPU


def on_gpu(report: Report, only: re.Pattern[str], gpus: str) -> None:
    """What matters most comes first, since what has not ended by the deadline is left out."""
    deadline = time.monotonic() + SECONDS

    def run(job: Job) -> dict[str, Result]:
        return report.add(job.section, run_apart(job.module, job.names, SECONDS, os.environ, deadline))

    def run_chosen(jobs: Sequence[Job], workers: int) -> None:
        chosen = [job._replace(names=[name for name in job.names if only.search(name)]) for job in jobs]
        run_jobs([job for job in chosen if job.names], run, workers, gpu["free GiB"])

    gpu = run(Job("GPU", "benchmarks.gpu.timing", ["gpu"], 0))["gpu"]
    if "error" in gpu:
        return
    workers = max(1, usable_processors() - 1)
    run_chosen(lists.jobs_for_one_gpu(gpu["free GiB"], workers), workers)
    gpus = gpus or ",".join(gpu["gpus"][:2])
    if "," in gpus:
        names = [f"cards {name} on {gpus}" for name in lists.SEVERAL_GPUS]
        run_chosen([Job("Several GPUs", "benchmarks.gpu.several", names, 0)], workers=1)


def compile_only(report: Report, only: re.Pattern[str], architectures: Sequence[str]) -> None:
    def run(architecture: str) -> None:
        names = [f"{architecture} {name}" for name in [*lists.STEPS, *lists.kernels()]]
        chosen = [name for name in names if only.search(name)]
        environment = os.environ | {"JAX_PLATFORMS": "cpu"}
        report.add(architecture, run_apart("benchmarks.gpu.offline", chosen, 900, environment))

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(run, architectures))


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    parser.add_argument("--compile-only", action="store_true", help="compile for sm_86 and sm_75, without a GPU")
    parser.add_argument("--all", action="store_true", help="compile for six architectures, on two versions of JAX")
    parser.add_argument("--fetch", action="store_true", help="download the wheels for a machine without a network")
    parser.add_argument("--only", default="", type=re.compile, metavar="REGEX", help="run only the tasks it finds")
    parser.add_argument(
        "--cards", dest="gpus", default="", metavar="A,B", help="the devices to use (the first two GPUs)"
    )
    parser.add_argument("--out", type=Path, default=Path("build"), help="the folder for the reports (build)")
    options = parser.parse_args()
    offline = options.compile_only or options.all
    report = Report(options.out, "compile" if offline else "check")
    if offline:
        compile_only(report, options.only, list(GPUS) if options.all else ["sm_86", "sm_75"])
    else:
        with tempfile.TemporaryDirectory(prefix="jinfer-gpu-check-") as scratch:
            os.environ |= {"JINFER_CACHE": scratch, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
            on_gpu(report, options.only, options.gpus)
    sys.exit(report.close())


if __name__ == "__main__":
    main()
