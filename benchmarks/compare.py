"""Runs jinfer and a natively built llama.cpp in turns, on the same files and threads, and prints a Markdown table."""

import argparse
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import psutil

from benchmarks.models import MODELS, model_path
from benchmarks.turns import spread
from jinfer.models.architectures import config_of
from jinfer.models.config import trunk_tensors
from jinfer.weights.header import read_header

HERE = Path(__file__).parent
JINFER = Path(sys.executable).with_name("jinfer")
PROMPT, REPLY = 512, 64


@dataclass
class Run:
    prefill: float
    decode: float
    peak_bytes: int


def measure(*command: object) -> Run:
    with subprocess.Popen([*map(str, command)], stdout=subprocess.PIPE) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {' '.join(map(str, command))}")
    rates = json.loads(output)
    return Run(rates["prefill"][-1], rates["decode"][-1], usage.ru_maxrss * 1024)


def seconds_to_first_token(path: Path, threads: int) -> float:
    command = [
        JINFER,
        "chat",
        "--no-warmup",
        "--spec-type=none",
        "-m",
        path,
        "-t",
        str(threads),
        "-n",
        "1",
        "-p",
        "What is the capital of France?",
    ]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        process.stdout.read(1)
        seconds = time.perf_counter() - start
        process.stdout.read()
    if process.returncode:
        sys.exit(f"jinfer chat failed on {path}")
    return seconds


def bytes_per_token(path: Path) -> float:
    """All the weights, less the experts that are not chosen and an embedding that is not also the head."""
    header = read_header(path)
    config = config_of(header)

    def share(name: str) -> float:
        if name == "token_embd.weight":
            return "output.weight" not in header.tensors
        return config.experts.used / config.experts.count if config.experts and "_exps." in name else 1

    return sum(tensor.nbytes * share(tensor.name) for tensor in trunk_tensors(header, config))


def speeds(ours: list[float], theirs: list[float]) -> str:
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    return f"{median(ours):.1f} | {median(theirs):.1f} | {spread(ratios)}"


def row(name: str, args: argparse.Namespace, bandwidth_program: Path) -> str:
    path = model_path(name)
    peer = ["--peer", args.peer] if args.peer else []
    # llama.cpp rearranges a copy of some weights. Where that pushes the file out of memory, each engine prefills twice,
    # so that neither is timed while it reads experts from the disk.
    runs = 1 + (2 * path.stat().st_size > psutil.virtual_memory().total)
    peer += ["--warm", PROMPT] if runs > 1 else []
    ours, theirs, bandwidths = [], [], []
    for _ in range(args.rounds):
        theirs.append(measure(sys.executable, HERE / "peer.py", path, args.threads, PROMPT, REPLY, *peer))
        ours.append(
            measure(JINFER, "bench", "-m", path, "-t", args.threads, "-p", PROMPT, "-n", REPLY, "-r", runs, "--json")
        )
        bandwidths.append(float(subprocess.check_output([bandwidth_program, str(args.threads)])))
    share = median(run.decode * bytes_per_token(path) / limit for run, limit in zip(ours, bandwidths, strict=True))
    file_bytes = sum(tensor.nbytes for tensor in read_header(path).tensors.values())
    start = [seconds_to_first_token(path, args.threads) for _ in range(2)][1]
    cells = [
        name if name in MODELS else path.name,
        speeds([run.prefill for run in ours], [run.prefill for run in theirs]),
        speeds([run.decode for run in ours], [run.decode for run in theirs]),
        f"{share:.0%} of {median(bandwidths) / 1e9:.0f} GB/s",
        f"{start:.1f} s",
        f"{(max(run.peak_bytes for run in ours) - file_bytes) / 1e6:.0f} MB",
    ]
    return f"| {' | '.join(cells)} |"


def processor() -> str:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return name[1] if name else platform.machine()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=f"GGUF files, or any of {', '.join(MODELS)}")
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peer", type=Path, help="a folder with your own build of llama-bench")
    args = parser.parse_args()
    for name in args.models:
        if name not in MODELS and not Path(name).is_file():
            parser.error(f"{name} is neither a file nor one of {', '.join(MODELS)}")

    print(f"{processor()}, {args.threads} threads, median of {args.rounds} rounds, tokens a second\n")
    print("| Model | Prefill | llama.cpp | Ratio | Decode | llama.cpp | Ratio | Bandwidth | Start | Extra memory |")
    print("|---" * 10 + "|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder) / "bandwidth"
        compiler = os.environ.get("CXX", "c++")
        subprocess.check_call([compiler, "-O3", "-march=native", "-pthread", HERE / "bandwidth.cc", "-o", program])
        for name in args.models:
            print(row(name, args, program), flush=True)


if __name__ == "__main__":
    main()
