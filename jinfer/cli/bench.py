"""`jinfer bench` times prefill and decoding as a user gets them, with sampling and detokenizing."""

import json
import random
import statistics
from dataclasses import dataclass

import jinfer
from jinfer.cli import devices
from jinfer.cli.flags import Parser
from jinfer.options.declare import MAX_CONTEXT, SWITCH, OptionGroup, integer, option
from jinfer.options.drafts import DraftOptions
from jinfer.options.engine import EngineOptions
from jinfer.options.model import ModelOptions


@dataclass(frozen=True)
class Bench(OptionGroup):
    """Measurement"""

    n_prompt: int = option(512, integer(0, MAX_CONTEXT), "tokens to prefill; 0 leaves prefill out", "-p")
    n_gen: int = option(128, integer(0, MAX_CONTEXT), "tokens to decode; 0 leaves decoding out", "-n")
    n_depth: int = option(0, integer(0, MAX_CONTEXT), "tokens in the context before each test", "-d")
    repetitions: int = option(3, integer(1, 1000), "runs of each test", "-r")
    json: bool = option(False, SWITCH, "print each run's tokens a second as JSON")


GROUPS = Bench, ModelOptions, EngineOptions, DraftOptions, *devices.GROUPS


def run(arguments: list[str]) -> None:
    description = "Measures tokens a second, without drafts unless a flag asks for them."
    keywords = Parser("bench", description, GROUPS).keywords(arguments)
    if devices.Listing().take(keywords).print_if_asked():
        return
    bench = Bench().take(keywords)
    needed = bench.n_depth + max(bench.n_prompt, bench.n_gen + 1, 32) + 2
    keywords = {"ctx_size": needed, "cache_ram": 0} | keywords
    if not any(option.name in keywords for option in DraftOptions.options()):
        keywords["spec_type"] = "none"
    llm = jinfer.LLM(**keywords, ignore_eos=True, seed=0)
    if llm.plan.config.context_length < needed:  # only the speed counts here, so a test may go past the trained length
        from jinfer.models.config import length_override

        llm.close()
        keywords["override_kv"] = [*keywords.get("override_kv", []), length_override(llm.plan.header, needed)]
        llm = jinfer.LLM(**keywords, ignore_eos=True, seed=0)
    if llm.plan.context < needed:
        raise jinfer.RequestError(f"these tests need a context of {needed} tokens, not {llm.plan.context}")
    rng = random.Random(0)

    def fresh(count: int) -> list[int]:
        return rng.choices(range(llm.plan.config.vocab_size), k=count)

    def rate(test: str) -> float:
        """Runs one test, and gives its tokens a second. The tokens of --n-depth come from the prefix cache."""
        if test == "prefill":
            return llm.generate(depth + fresh(bench.n_prompt), max_tokens=1).timings.prompt_per_second
        return llm.generate(depth + fresh(1), max_tokens=bench.n_gen + 1).timings.predicted_per_second

    llm.generate(fresh(32), max_tokens=2)  # brings the weights into memory
    depth = fresh(bench.n_depth)
    if depth:
        llm.generate(depth, max_tokens=0)
    tests = {test: tokens for test, tokens in {"prefill": bench.n_prompt, "decode": bench.n_gen}.items() if tokens}
    rates = {test: [rate(test) for _ in range(bench.repetitions)] for test in tests}
    if bench.json:
        print(json.dumps(rates))
        return
    for test, runs in rates.items():
        spread = f"{min(runs):.1f} to {max(runs):.1f}"
        print(f"{test:<8}{tests[test]:>6} tokens {statistics.median(runs):>9.1f} tokens/s  ({spread})")
