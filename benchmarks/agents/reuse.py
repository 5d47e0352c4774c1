"""Judges how much of the turn before a turn took from the prefix cache."""

from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.agents.model import THINKING, ScriptedPrompter, Turn
from jinfer.text.messages.normalize import reasoning_of

MAX_RECOMPUTED = 64


@dataclass(frozen=True)
class Reuse:
    recomputed: int  # tokens of the previous prompt and reply that did not come from the cache
    change: str
    is_fault: bool


def reuse_of(previous: Turn, turn: Turn, cached: int, input_processor: ScriptedPrompter) -> Reuse:
    recomputed = max(0, len(previous.tokens) - cached)
    if turn.chat.tools != previous.chat.tools:
        return Reuse(recomputed, "the agent changed its tools", is_fault=False)
    before = _texts(previous, input_processor)
    after = _texts(turn, input_processor)
    for index, (old, new) in enumerate(zip(before, after, strict=False)):
        if old != new:
            return Reuse(recomputed, f"the agent changed message {index} ({old[0]})", is_fault=False)
    replies = [message for message in turn.chat.messages if message["role"] == "assistant"]
    thinking = THINKING.partition("\n")[0]
    kept = input_processor.tokenizer.decode(turn.builder.request.prompt).count(thinking)
    is_new_question = bool(replies) and not replies[-1].get("tool_calls")
    if is_new_question and not kept and all(map(reasoning_of, replies)):
        shared = _shared_length(previous.tokens, turn.tokens)
        return Reuse(recomputed, "the template dropped thinking", is_fault=shared - cached > MAX_RECOMPUTED)
    return Reuse(recomputed, "appends", is_fault=recomputed > MAX_RECOMPUTED)


def _shared_length(one: Sequence[int], other: Sequence[int]) -> int:
    differences = (index for index, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))


def _texts(turn: Turn, input_processor: ScriptedPrompter) -> list[tuple[str, str]]:
    return [(message["role"], message["content"]) for message in input_processor.template.normalize(turn.chat.messages)]
