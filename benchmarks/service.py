"""Measures the service, and prints a Markdown table. Run it as `python -m benchmarks.service`."""

import argparse
import asyncio
import collections
import json
import random
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from unittest import mock

import jax
import psutil

import jinfer
from benchmarks.clients import HOST, Server, serving
from benchmarks.machine import processor
from benchmarks.models import model_path
from benchmarks.turns import spread
from jinfer.engine.engine import Engine
from jinfer.frontend.input_processor import InputProcessor
from jinfer.frontend.streaming import AsyncDeltas
from jinfer.options.chat import ChatOptions
from jinfer.options.sampling import Sampling
from jinfer.serving.grpc.client import Client

PROMPT = 16
STREAMS = 4
CLIENTS = 200
CONTEXT = 4096
FLAGS = "-c", CONTEXT, "--spec-type", "none"
Row = tuple[str, str]


def prompt(seed: int) -> list[int]:
    return random.Random(seed).choices(range(100, 256), k=PROMPT)


def fixed(tokens: int) -> dict:
    return {"max_tokens": tokens, "ignore_eos": True, "seed": 1}


def arrivals(stream: Iterable[object]) -> list[float]:
    return [time.perf_counter() for _ in stream]


def total_rate(*streams: list[float]) -> float:
    """Tokens a second as the clients get them, while all the streams are decoding."""
    start = max(times[0] for times in streams)
    end = min(times[-1] for times in streams)
    return sum(start < moment <= end for times in streams for moment in times) / (end - start)


def ratio(ours: list[float], theirs: list[float]) -> str:
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    return f"{spread(ratios)}: {median(ours):.1f} against {median(theirs):.1f} tokens a second"


def one_stream(args: argparse.Namespace) -> Iterator[Row]:
    path = model_path(args.small)
    rates = collections.defaultdict(list)
    with (
        serving(path, "-t", args.threads, *FLAGS) as server,
        jinfer.LLM(path, threads=args.threads, ctx_size=CONTEXT, spec_type="none") as llm,
        Client(f"{HOST}:{server.grpc_port}") as client,
    ):
        ways = [("library", llm), ("HTTP", server), ("gRPC", client)]
        for index in range(args.rounds):
            for name, way in ways[index % 3 :] + ways[: index % 3]:
                rates[name].append(total_rate(arrivals(way.stream(prompt(0), **fixed(2 * args.tokens)))))
    for name in ("HTTP", "gRPC"):
        yield f"One stream over {name}, against the library, {args.small}", ratio(rates[name], rates["library"])


def four_streams(args: argparse.Namespace) -> Iterator[Row]:
    path = model_path(args.large)
    one = []
    four = []
    with serving(path, "-t", args.threads, *FLAGS) as server, ThreadPoolExecutor(STREAMS) as pool:
        for _ in range(args.rounds):
            for rates, count in ((one, 1), (four, STREAMS)):
                streams = [server.stream(prompt(seed), **fixed(args.tokens)) for seed in range(count)]
                rates.append(total_rate(*pool.map(arrivals, streams)))
    yield f"Four streams over HTTP, against one, {args.large}", ratio(four, one)


def python_time(args: argparse.Namespace) -> Iterator[Row]:
    """The engine's thread also runs kernels, so its time inside compiled programs is taken off."""
    inside = []
    call = jax.stages.Compiled.__call__

    def timed(program: jax.stages.Compiled, *arguments: object) -> object:
        start = time.thread_time()
        result = call(program, *arguments)
        inside.append(time.thread_time() - start)
        return result

    async def run(engine: Engine) -> None:
        input_processor = InputProcessor(engine, ChatOptions(), Sampling(**fixed(args.tokens)))
        builders = [input_processor.completion(prompt(seed), input_processor.sampling) for seed in range(STREAMS)]
        await asyncio.gather(*(AsyncDeltas(engine, builder).reply() for builder in builders))

    with jinfer.LLM(model_path(args.large), threads=args.threads, ctx_size=CONTEXT, spec_type="none") as llm:
        engine = llm._engine
        each_step = []
        clock = time.pthread_getcpuclockid(engine._loop.thread.ident)
        for _ in range(args.rounds):
            inside.clear()
            start = time.clock_gettime(clock)
            steps = engine.statistics().steps
            with mock.patch.object(jax.stages.Compiled, "__call__", timed):
                asyncio.run(run(engine))
            each_step.append((time.clock_gettime(clock) - start - sum(inside)) / (engine.statistics().steps - steps))
    ends = f"({1000 * min(each_step):.2f} to {1000 * max(each_step):.2f})"
    yield "Python's time on the engine's thread, four streams", f"**{1000 * median(each_step):.2f} ms** {ends} a step"


def visit(server: Server, index: int, expected: list[int]) -> str:
    body = {"prompt": prompt(index % 8), "return_tokens": True, **fixed(len(expected))}
    if index % 3 == 0:
        connection = server.send("/completion", body | {"max_tokens": -1, "stream": index % 2 == 0})
        time.sleep(2 * random.Random(index).random())
        connection.close()
        return "hung up"
    with server.request("/completion", body) as response:
        answer = json.load(response)
    if response.status == 429 and answer["error"]["message"]:
        return "refused"
    return "answered" if answer.get("tokens") == expected else "failed"


def crowd(args: argparse.Namespace) -> Iterator[Row]:
    """An answer counts if it is the one that a lone client gets. A request that outlived its client would stay open."""
    path = model_path(args.small)
    outcomes = collections.Counter()
    levels = []
    with serving(path, "-t", args.threads, *FLAGS) as server, ThreadPoolExecutor(CLIENTS) as pool:
        lone = [[t for event in server.stream(prompt(seed), **fixed(8)) for t in event["tokens"]] for seed in range(8)]
        for _ in range(args.rounds):
            outcomes.update(pool.map(lambda index: visit(server, index, lone[index % 8]), range(CLIENTS)))
            time.sleep(3)
            levels.append((server.open_requests(), server.process.num_fds(), server.process.memory_info().rss >> 20))
    counts = ", ".join(f"{outcomes[name]} {name}" for name in ("answered", "refused", "hung up", "failed"))
    yield f"{CLIENTS} clients at once, a third of which hang up, in all rounds", counts
    names = "Open requests", "Open files", "Resident MiB"
    for name, values in zip(names, zip(*levels, strict=True), strict=True):
        yield f"{name} after each round", ", ".join(map(str, values))


ROWS = {"one": one_stream, "four": four_streams, "python": python_time, "crowd": crowd}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=list(ROWS), help=f"any of {', '.join(ROWS)}")
    parser.add_argument("--small", default="360M-Q8_0", help="the model for one stream and for the crowd")
    parser.add_argument("--large", default="1.7B-Q8_0", help="the model for four streams")
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=64, help="in each of four streams; one stream has twice as many")
    args = parser.parse_args()
    for name in set(args.rows) - set(ROWS):
        parser.error(f"{name} is not one of {', '.join(ROWS)}")

    print(f"{processor()}, {args.threads} threads, median of {args.rounds} rounds\n\n| What | Result |\n|---|---|")
    for name in args.rows:
        for row in ROWS[name](args):
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
