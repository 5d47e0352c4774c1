"""Two engines that do the same jobs in turns."""

from collections.abc import Iterable, Iterator, Sequence
from statistics import median
from typing import Any

import jinfer

Pair = tuple[list[jinfer.Reply], list[jinfer.Reply]]


def in_turns(first: jinfer.LLM, second: jinfer.LLM, jobs: Iterable[Sequence[Any]]) -> Iterator[Pair]:
    """A job is prompts that run at once. The engines take turns at starting, and must draw the same tokens."""
    for llm in first, second:
        llm.generate("Good morning.", max_tokens=8, ignore_eos=True)
    for index, prompts in enumerate(jobs):
        replies = {llm: llm.generate(prompts) for llm in ((second, first) if index % 2 else (first, second))}
        for one, other in zip(replies[first], replies[second], strict=True):
            assert one.token_ids == other.token_ids, f"the replies differ:\n{one.text!r}\n{other.text!r}"
        yield replies[first], replies[second]


def spread(ratios: Sequence[float]) -> str:
    return f"**{median(ratios):.2f}**" + f" ({min(ratios):.2f} to {max(ratios):.2f})" * (len(ratios) > 1)
