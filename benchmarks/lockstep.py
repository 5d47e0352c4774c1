"""Two engines that do the same jobs, and take turns at every step, so that a machine's moods hit both alike.

It resolves differences of a percent or two, but only on one CPU device: elsewhere steps overlap.
"""

import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import jinfer


@dataclass
class Run:
    """One engine's side of a job. The replies' own times include the other's turns."""

    replies: list[jinfer.Reply] = field(default_factory=list)
    prefill_seconds: float = 0  # of the steps that held a prefill
    decoding_seconds: float = 0  # of the others, which drew `decoded` tokens
    decoded: int = 0
    steps: int = 0  # likewise

    @property
    def rate(self) -> float:
        return self.decoded / self.decoding_seconds

    @property
    def seconds(self) -> float:
        return self.prefill_seconds + self.decoding_seconds


Pair = tuple[Run, Run]


def in_lockstep(first: jinfer.LLM, second: jinfer.LLM, jobs: Iterable[Sequence[Any]]) -> Iterator[Pair]:
    """A job is prompts that run at once. The engine that has drawn fewer tokens goes next; both must draw the same."""
    llms = (first, second)
    turn = threading.Condition()
    for llm in llms:
        llm.generate("Good morning.", max_tokens=8, ignore_eos=True)
    runs = [Run(), Run()]
    drawn = [0, 0]

    def take_turns(side: int) -> None:
        core = llms[side]._engine._core
        counters = llms[side]._engine._counters
        step = core.step

        def timed() -> None:
            with turn:
                turn.wait_for(lambda: drawn[side] <= drawn[1 - side] or runs[1 - side].replies)
                run = runs[side]
                predicted = counters.predicted_tokens
                prompt = counters.prompt_tokens
                began = time.perf_counter()
                step()
                core.executor.wait()
                seconds = time.perf_counter() - began
                tokens = counters.predicted_tokens - predicted
                if counters.prompt_tokens > prompt:
                    run.prefill_seconds += seconds
                else:
                    run.decoding_seconds += seconds
                    run.decoded += tokens
                    run.steps += 1
                drawn[side] += tokens
                turn.notify_all()

        core.step = timed

    def generate(side: int, prompts: Sequence[Any]) -> None:
        replies = llms[side].generate(prompts)
        with turn:
            runs[side].replies = replies
            turn.notify_all()

    take_turns(0)
    take_turns(1)
    with ThreadPoolExecutor(2) as pool:
        for index, prompts in enumerate(jobs):
            runs[:] = Run(), Run()
            list(pool.map(generate, (1, 0) if index % 2 else (0, 1), [prompts] * 2))
            for one, other in zip(runs[0].replies, runs[1].replies, strict=True):
                assert one.token_ids == other.token_ids, f"the replies differ:\n{one.text!r}\n{other.text!r}"
            yield runs[0], runs[1]
