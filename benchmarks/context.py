"""Runs the same job with a small and a large --ctx-size, in turns, and prints the ratio of their speeds."""

import argparse
from statistics import median

import jinfer
from benchmarks.models import MODELS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="synthetic-0.8B-Q8_0", help="a GGUF file, or a name as in compare")
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    path = MODELS[args.model]() if args.model in MODELS else args.model
    engines = [jinfer.LLM(path, ctx_size=size, max_tokens=17, ignore_eos=True) for size in (8192, 196608)]
    rounds = [[llm.generate(range(i, i + 128)).timings for llm in engines] for i in range(1 + args.rounds)][1:]
    for test, rate in (("prefill", "prompt_per_second"), ("decode", "predicted_per_second")):
        ratios = [getattr(large, rate) / getattr(small, rate) for small, large in rounds]
        print(f"{test}: -c 196608 over -c 8192 is {median(ratios):.3f} ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
