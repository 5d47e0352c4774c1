"""Runs a model on virtual CPU devices and as one stage, in turns, and prints the ratios of their speeds.

The devices share the same cores, so this shows what stages cost, and not what a second GPU gains.
"""

import argparse

import jax
import psutil

import jinfer
from benchmarks.machine import processor
from benchmarks.models import model_path
from benchmarks.turns import in_turns, spread

MOE = "synthetic-35B-A3B-8L-Q4"
DENSE = "1.7B-Q8_0"
ROWS = {
    "experts": ("Experts on the host, with one other device", MOE, {"device": "CPU0", "cpu_moe": True}),
    "experts-2": ("Experts on the host, with two other devices", MOE, {"device": "CPU0,CPU1", "cpu_moe": True}),
    "layers": ("A layer split on two devices", DENSE, {"device": "CPU0,CPU1"}),
    "layers-moe": ("A layer split on two devices", MOE, {"device": "CPU0,CPU1"}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=list(ROWS), help=f"any of {', '.join(ROWS)}")
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--prompt", type=int, default=512, help="tokens to prefill")
    args = parser.parse_args()
    for name in set(args.rows) - set(ROWS):
        parser.error(f"{name} is not one of {', '.join(ROWS)}")
    jax.config.update("jax_num_cpu_devices", 3)

    print(f"{processor()}, {args.threads} threads, the median ratio to one stage and its range\n")
    print("| What | Prefill | Decode |\n" + "|---" * 3 + "|", flush=True)
    common = {"threads": args.threads, "ctx_size": 4096, "spec_type": "none", "max_tokens": 33, "ignore_eos": True}
    for what, model, placement in map(ROWS.__getitem__, args.rows):
        path = model_path(model)
        jobs = [[range(i, i + args.prompt)] for i in range(1 + args.rounds)]
        with (
            jinfer.LLM(path, device="CPU", seed=1, **common) as one,
            jinfer.LLM(path, seed=1, **common | placement) as many,
        ):
            timings = [(first.timings, second.timings) for [first], [second] in in_turns(one, many, jobs)][1:]
        prefill = spread([second.prompt_per_second / first.prompt_per_second for first, second in timings])
        decode = spread([second.predicted_per_second / first.predicted_per_second for first, second in timings])
        print(f"| {what}, {model} | {prefill} | {decode} |", flush=True)


if __name__ == "__main__":
    main()
