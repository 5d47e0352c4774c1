"""Runs the same job with a small and a large --ctx-size, in lockstep, and prints the ratio of their speeds."""

import argparse
from pathlib import Path
from typing import Any

import jinfer
from benchmarks.lockstep import Pair, in_lockstep
from benchmarks.models import model_path
from benchmarks.turns import spread


def small_and_large(path: Path, rounds: int, **options: Any) -> list[Pair]:
    options |= {"max_tokens": 17, "ignore_eos": True, "seed": 1}
    with jinfer.LLM(path, ctx_size=8192, **options) as small, jinfer.LLM(path, ctx_size=196608, **options) as large:
        return list(in_lockstep(small, large, ([range(i, i + 128)] for i in range(1 + rounds))))[1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="synthetic-0.8B-Q8_0", help="a GGUF file, or a name as in compare")
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    pairs = small_and_large(model_path(args.model), args.rounds, spec_type="none")
    prefill = spread([small.prefill_seconds / large.prefill_seconds for small, large in pairs])
    decode = spread([large.rate / small.rate for small, large in pairs])
    print(f"-c 196608 over -c 8192: prefill {prefill}, decode {decode}")


if __name__ == "__main__":
    main()
