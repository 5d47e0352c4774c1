"""Measures sleep: `cycles` with a projector and MTP, and the time from a `wake` to the first token.

Run `python -m benchmarks.sleep cycles` or `python -m benchmarks.sleep wake`. It fails if a cycle changes the plan or
the tokens, or compiles anything.
"""

import argparse
import random
import time
from collections.abc import Iterator
from statistics import median
from typing import Any

import jax
import psutil

import jinfer
from benchmarks.images import synthetic_files
from benchmarks.lockstep import in_lockstep
from benchmarks.models import model_path
from benchmarks.turns import spread
from jinfer.engine.core import EngineCore
from jinfer.planner.plan import MIB
from tests import tiny_vision
from tests.drawings import discs

QUESTION = [{"role": "user", "content": "What is the capital of France, and what is it known for?"}]


def resident() -> float:
    return psutil.Process().memory_info().rss / MIB


def held(llm: jinfer.LLM) -> float:
    """MiB of the weights, and of as much of the pools as is in use."""
    plan = llm.plan

    def pools(core: EngineCore) -> int:
        pages = core.scheduler.cache.pages
        snapshots = core.scheduler.cache.snapshots
        states = 1 + plan.snapshots - len(snapshots.free_list) if snapshots else 0
        return (plan.pages - len(pages.free_list)) * plan.page_bytes + states * plan.state_bytes

    projector = sum(tensor.nbytes for tensor in plan.projector.header.tensors.values()) if plan.projector else 0
    return (plan.weight_bytes + projector + llm._engine.call(pools)) / MIB


def sleeps(llm: jinfer.LLM, count: int) -> Iterator[None]:
    """Puts it to sleep so many times, for the caller to wake, and then prints what its memory did."""
    compiled = []
    plan = llm.plan
    awake = []
    asleep = []
    shares = []
    seconds = []
    jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: compiled.append(name))
    for _ in range(count):
        size = held(llm)
        awake.append(resident())
        began = time.perf_counter()
        llm._engine.sleep()
        seconds.append(time.perf_counter() - began)
        asleep.append(resident())
        shares.append((awake[-1] - asleep[-1]) / size)
        yield
        assert llm._engine.plan is plan and not llm._engine.is_sleeping
    assert not [name for name in compiled if "trace" not in name], "a program was compiled"
    awake.append(resident())
    print(f"Resident MiB, awake: {' '.join(f'{each:.0f}' for each in awake)}")
    print(f"Resident MiB, asleep: {' '.join(f'{each:.0f}' for each in asleep)}")
    print(f"After the last wake, against before the first sleep: {awake[-1] / awake[0] - 1:+.1%}")
    print(f"After the last wake, against after the first: {awake[-1] / awake[1] - 1:+.1%}")
    print(f"Given back, against {size:.0f} MiB of weights and used pools: {spread(shares)}")
    print(f"Seconds to fall asleep: {spread(seconds)}", flush=True)


def cycles(args: argparse.Namespace, options: dict[str, Any]) -> None:
    path = model_path(args.model or "synthetic-0.8B-MTP-Q8_0")
    rng = random.Random(0)
    options |= {"mmproj": args.mmproj or str(synthetic_files("0.8B", "F16")[1]), "image_max_tokens": 64}
    options |= {"spec_type": "draft-mtp", "spec_draft_n_max": 2, "seed": 0, "ignore_eos": True, "max_tokens": 24}
    if not args.model:  # whose template takes only text
        options["chat_template_file"] = str(template := path.with_suffix(".jinja"))
        template.write_text(tiny_vision.chat_template(tiny_vision.QWEN))
    parts = [{"type": "image", "image": discs(192, 128, 0)}, {"type": "text", "text": "What is this?"}]
    with jinfer.LLM(path, **options) as llm:
        first = llm.chat([{"role": "user", "content": parts}], max_tokens=6)
        for _ in sleeps(llm, args.count or 20):
            reply = llm.chat([{"role": "user", "content": parts}], max_tokens=6)
            assert reply.token_ids == first.token_ids and reply.timings.draft_n == first.timings.draft_n > 0
        with jinfer.LLM(path, **options) as fresh:
            pairs = list(in_lockstep(fresh, llm, ([rng.choices(range(1000), k=64)] for _ in range(args.jobs))))
    print("Speed against an engine that has never slept, in lockstep:")
    print(f"  decoding {spread([slept.rate / fresh.rate for fresh, slept in pairs])}")
    print(f"  prefill {spread([fresh.prefill_seconds / slept.prefill_seconds for fresh, slept in pairs])}")


def wake(args: argparse.Namespace, options: dict[str, Any]) -> None:
    def first_token() -> tuple[float, list[int]]:
        began = time.perf_counter()
        reply = llm.chat(QUESTION, max_tokens=1, temperature=0, cache_prompt=False)
        return time.perf_counter() - began, list(reply.token_ids)

    with jinfer.LLM(model_path(args.model or "1.7B-Q8_0"), **options) as llm:
        awake = [first_token() for _ in range(3)]
        woken = [first_token() for _ in sleeps(llm, args.count or 5)]
        assert all(tokens == awake[0][1] for _, tokens in woken)
        count = llm.chat(QUESTION, max_tokens=1).usage.prompt_tokens
    print(f"Seconds to the first token after {count} of prompt, from sleep: {spread([each for each, _ in woken])}")
    print(f"The same while awake: {median(each for each, _ in awake):.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["cycles", "wake"])
    parser.add_argument("--model", help="a file, or a name in benchmarks/models.py")
    parser.add_argument("--mmproj", help="the projector of --model, for cycles")
    parser.add_argument("--count", type=int, help="of sleeps; 20 for cycles and 5 for wake")
    parser.add_argument("--jobs", type=int, default=6, help="in lockstep")
    parser.add_argument("--threads", type=int, default=-1)
    parser.add_argument("--load-mode", default="mmap")
    args = parser.parse_args()
    options = {"threads": args.threads, "load_mode": args.load_mode, "ctx_size": 8192}
    (cycles if args.what == "cycles" else wake)(args, options)


if __name__ == "__main__":
    main()
