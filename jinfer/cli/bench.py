"""`jinfer bench`: times what a user gets, through the engine with sampling and detokenizing."""

import json
import statistics
from collections.abc import Callable
from dataclasses import dataclass

import jinfer
from jinfer.cli.flags import Parser
from jinfer.options import MAX_CONTEXT, SWITCH, EngineOptions, Group, ModelOptions, integer, option


@dataclass(frozen=True)
class Bench(Group):
    """Measurement"""

    n_prompt: int = option(512, integer(0, MAX_CONTEXT), "tokens to prefill; 0 leaves prefill out", "-p")
    n_gen: int = option(128, integer(0, MAX_CONTEXT), "tokens to decode; 0 leaves decoding out", "-n")
    n_depth: int = option(0, integer(0, MAX_CONTEXT), "tokens in the context before decoding starts", "-d")
    repetitions: int = option(3, integer(1, 1000), "runs of each test", "-r")
    json: bool = option(False, SWITCH, "print each run's tokens a second as JSON")


GROUPS = Bench, ModelOptions, EngineOptions


def run(arguments: list[str]) -> None:
    keywords = Parser("bench", "Measures tokens a second.", GROUPS).keywords(arguments)
    bench = Bench().take(keywords)
    keywords.setdefault("ctx_size", max(bench.n_prompt, bench.n_depth + bench.n_gen + 1) + 2)
    llm = jinfer.LLM(**keywords, ignore_eos=True, seed=0)
    words = llm.tokenize("The quick brown fox jumps over the lazy dog, and then it rests. ")

    def timed(prompt: int, reply: int) -> "jinfer.Reply":
        done = llm.generate((words * (prompt // len(words) + 1))[:prompt], max_tokens=reply)
        if done.usage.completion_tokens < reply:
            raise jinfer.RequestError(f"{prompt + reply} tokens do not fit a context of {keywords['ctx_size']}")
        return done

    tests: dict[str, tuple[int, Callable[[], float]]] = {
        "prefill": (bench.n_prompt, lambda: timed(bench.n_prompt, 1).timings.prompt_per_second),
        "decode": (bench.n_gen, lambda: timed(bench.n_depth + 1, bench.n_gen + 1).timings.predicted_per_second),
    }
    timed(1, 2)  # brings the weights into memory
    rates = {name: [test() for _ in range(bench.repetitions)] for name, (tokens, test) in tests.items() if tokens}
    if bench.json:
        print(json.dumps(rates))
        return
    for name, runs in rates.items():
        spread = f"{min(runs):.1f} to {max(runs):.1f}"
        print(f"{name:<8}{tests[name][0]:>6} tokens {statistics.median(runs):>9.1f} tokens/s  ({spread})")
