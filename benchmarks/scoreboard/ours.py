"""jinfer, as a user gets it: through the engine, with sampling and detokenizing."""

import random
import time
from pathlib import Path

import jinfer
from benchmarks.scoreboard.apart import peak_bytes
from jinfer.models.config import length_override
from jinfer.weights.header import read_header


class Jinfer:
    """Rates are tokens a second, without drafts, on random tokens that follow `depth` cached ones."""

    peak_bytes = staticmethod(peak_bytes)

    def __init__(self, path: Path, threads: int, context: int, depth: int = 0, kv_type: str = "f16") -> None:
        sizes = {"ctx_size": context, "cache_type_k": kv_type, "cache_type_v": kv_type, "cache_ram": 0}
        sizes["override_kv"] = length_override(read_header(path), context)
        self._llm = jinfer.LLM(path, threads=threads, spec_type="none", ignore_eos=True, seed=0, **sizes)
        self._random = random.Random(0)
        self._past = self._fresh(depth)
        self._llm.generate(self._past or self._fresh(1), max_tokens=0)

    def prefill(self, tokens: int) -> float:
        return self._llm.generate(self._past + self._fresh(tokens), max_tokens=1).timings.prompt_per_second

    def decode(self, tokens: int, streams: int = 1) -> float:
        prompts = [self._past + self._fresh(1) for _ in range(streams)]
        replies = self._llm.generate(prompts, max_tokens=tokens + 1)
        # The streams may begin a step apart, so this counts from the first one's start to the last one's end.
        start = min(reply.timings.prompt_ms for reply in replies)
        end = max(reply.timings.prompt_ms + reply.timings.predicted_ms for reply in replies)
        return 1000 * streams * tokens / (end - start)

    def _fresh(self, count: int) -> list[int]:
        return self._random.choices(range(self._llm.plan.config.vocab_size), k=count)


class JinferChat:
    def __init__(self, path: Path, threads: int) -> None:
        self._llm = jinfer.LLM(path, threads=threads)

    def reply(self, messages: list[dict], most_tokens: int) -> tuple[str, int, float]:
        """The greedy reply, its tokens, and the seconds."""
        start = time.perf_counter()
        reply = self._llm.chat(messages, temperature=0, max_tokens=most_tokens)
        return reply.text, reply.usage.completion_tokens, time.perf_counter() - start
