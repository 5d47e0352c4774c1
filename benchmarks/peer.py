"""Times a natively built llama.cpp once, and prints tokens a second in the form of `jinfer bench --json`.

It times the low-level decode call, with no sampler, and takes the better of flash attention on and off.
"""

import argparse
import json
import random
import subprocess
import time
from pathlib import Path


def time_bindings(args: argparse.Namespace, flash: bool) -> dict[str, float]:
    import llama_cpp

    threads = {"n_threads": args.threads, "n_threads_batch": args.threads}
    context = max(args.prompt, args.gen + 1, args.warm + 1)
    llm = llama_cpp.Llama(args.model, n_ctx=context, flash_attn=flash, verbose=False, **threads)

    def seconds(batches: list[list[int]]) -> float:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(llm.ctx), True)
        arrays = [(llama_cpp.llama_token * len(batch))(*batch) for batch in batches]
        start = time.perf_counter()
        for array in arrays:
            if llama_cpp.llama_decode(llm.ctx, llama_cpp.llama_batch_get_one(array, len(array))):
                raise RuntimeError("llama_decode failed")
        llama_cpp.llama_synchronize(llm.ctx)
        return time.perf_counter() - start

    def fresh(count: int) -> list[int]:
        return random.choices(range(llm.n_vocab()), k=count)

    seconds([fresh(args.warm), fresh(1)])  # brings the weights into memory
    prefill = args.prompt / seconds([fresh(args.prompt)])
    return {"prefill": prefill, "decode": args.gen / seconds([fresh(1) for _ in range(args.gen)])}


def time_llama_bench(args: argparse.Namespace, flash: bool) -> dict[str, float]:
    options = {"-m": args.model, "-t": args.threads, "-p": args.prompt, "-n": args.gen, "-fa": int(flash)}
    flags = [str(word) for pair in options.items() for word in pair]
    output = subprocess.check_output([args.peer / "llama-bench", *flags, "-ngl", "0", "-r", "1", "-o", "json"])
    return {"prefill" if row["n_prompt"] else "decode": row["avg_ts"] for row in json.loads(output)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    for name in ("threads", "prompt", "gen"):
        parser.add_argument(name, type=int)
    parser.add_argument("--peer", type=Path)
    parser.add_argument("--warm", type=int, default=32, help="tokens of the untimed prefill; llama-bench has its own")
    args = parser.parse_args()
    runs = [(time_llama_bench if args.peer else time_bindings)(args, flash) for flash in (True, False)]
    print(json.dumps({test: [max(run[test] for run in runs)] for test in ("prefill", "decode")}))


if __name__ == "__main__":
    main()
