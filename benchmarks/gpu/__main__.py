"""Checks and times the GPU kernels on a card, or compiles them for cards that are not there."""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.gpu import lists
from benchmarks.gpu.cards import CARDS
from benchmarks.gpu.report import Report
from jinfer.ops.isolation import Result, run_apart

SECONDS = 440  # for all that runs on a card


def on_card(report: Report, scratch: str, only: str, cards: str) -> None:
    """What matters most comes first, since what has not ended by the deadline is left out."""
    deadline = time.monotonic() + SECONDS
    environment = os.environ | {"JINFER_CACHE": scratch, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}

    def run(module: str, names: Sequence[str], seconds: float = 90) -> Iterator[tuple[str, Result]]:
        return run_apart(
            module, [name for name in names if only in name or name == "card"], seconds, environment, deadline
        )

    card = report.add("Card", run("benchmarks.gpu.timing", ["card"]))["card"]
    if "error" in card:
        return
    kernels = list(map(str, lists.kernels()))
    workers = max(1, min(8, (os.cpu_count() or 1) // 2))
    with ThreadPoolExecutor(workers) as pool:
        shares = [("Speed", "benchmarks.gpu.whole", ["writing the synthetic 27B"])]
        shares += [("Tiny models", "benchmarks.gpu.whole", [name]) for name in lists.TINY_MODELS]
        shares += [("Kernels", "jinfer.ops.trials", kernels[i::workers]) for i in range(workers)]
        list(pool.map(lambda share: report.add(share[0], run(*share[1:], seconds=180)), shares))
    cards = cards or ",".join(card["cards"][:2])
    checks, timings = (
        [f"cards {name} on {cards}" for name in names if "," in cards]
        for names in (lists.CARD_CHECKS, lists.CARD_TIMINGS)
    )
    report.add("Several cards", run("benchmarks.gpu.several", checks, 180))
    report.add("Speed", run("benchmarks.gpu.timing", lists.TIMINGS))
    report.add("Speed", run("benchmarks.gpu.whole", ["synthetic 27B"], 300))
    report.add("Several cards", run("benchmarks.gpu.several", timings, 300))
    report.add("Tile sizes", run("benchmarks.gpu.timing", lists.SWEEPS))


def compile_only(report: Report, only: str, architectures: Sequence[str]) -> None:
    def run(architecture: str) -> None:
        names = [f"{architecture} {name}" for name in [*lists.STEPS, *lists.kernels()]]
        environment = os.environ | {"JAX_PLATFORMS": "cpu"}
        report.add(architecture, run_apart("benchmarks.gpu.offline", [n for n in names if only in n], 900, environment))

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(run, architectures))


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    parser.add_argument("--compile-only", action="store_true", help="compile for sm_86 and sm_75, without a card")
    parser.add_argument("--all", action="store_true", help="compile for six architectures, on two versions of JAX")
    parser.add_argument("--fetch", action="store_true", help="download the wheels for a machine without a network")
    parser.add_argument("--only", default="", metavar="TEXT", help="run only the tasks that have this in their name")
    parser.add_argument("--cards", default="", metavar="A,B", help="the devices to split over (the first two cards)")
    parser.add_argument("--out", type=Path, default=Path("build"), help="the folder for the reports (build)")
    options = parser.parse_args()
    offline = options.compile_only or options.all
    report = Report(options.out, "compile" if offline else "check")
    if offline:
        compile_only(report, options.only, list(CARDS) if options.all else ["sm_86", "sm_75"])
    else:
        with tempfile.TemporaryDirectory(prefix="jinfer-gpu-check-") as scratch:
            on_card(report, scratch, options.only, options.cards)
    sys.exit(report.close())


if __name__ == "__main__":
    main()
