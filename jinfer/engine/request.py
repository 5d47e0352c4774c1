"""What every adapter submits to the engine, and the events that it gets back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from jinfer.errors import JinferError
from jinfer.executor.outputs import Logprob
from jinfer.kv_cache.scopes import NO_OWNER
from jinfer.multimodal.tiles import PlacedTile
from jinfer.options.sampling import Sampling
from jinfer.text.grammar.state import GrammarState

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Request:
    """Asks for up to `sampling.max_tokens` tokens, and for the logits of the prompt from `logits_from` on."""

    prompt: tuple[int, ...]
    sampling: Sampling
    logits_from: int | None = None
    is_further_choice: bool = field(default=False, kw_only=True)  # the queue took the first choice, so it takes this
    grammar: GrammarState | None = None
    # Called with the reply and the grammar when an end token is sampled. If it returns a grammar, the reply goes on.
    on_end_token: Callable[[Sequence[int], GrammarState | None], GrammarState | None] | None = None
    images: tuple[PlacedTile, ...] = ()  # in order; the prompt has the placeholder on each of their rows
    slot: int = -1  # the slot that the slot actions know it by, if not the one that it happens to run in
    owner: str = NO_OWNER  # it stands for the API key; requests of two owners share no cached tokens


@dataclass(frozen=True)
class Logits:
    """The logits of the next few tokens of the prompt."""

    rows: np.ndarray


@dataclass(frozen=True)
class PrefillEvent:
    """The progress of the prefill. It is sent when the request gets a slot, and after each chunk."""

    total: int
    cached: int
    processed: int  # the cached tokens included
    seconds: float


@dataclass(frozen=True)
class TokenEvent:
    """A sampled token, the end of the request, or both."""

    token_id: int | None
    logprob: Logprob | None
    finish_reason: FinishReason | None
    seconds: float  # since the engine began on the prompt
    cached: int  # tokens of the prompt that were not computed
    drafted: int = field(default=0, compare=False)  # the request's totals so far, which vary with the load
    accepted: int = field(default=0, compare=False)


Event = PrefillEvent | Logits | TokenEvent | JinferError


def is_last(event: Event) -> bool:
    return isinstance(event, JinferError) or (isinstance(event, TokenEvent) and event.finish_reason is not None)
