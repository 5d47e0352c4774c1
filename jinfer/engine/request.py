"""What every adapter submits to the engine, and the events that it gets back."""

from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np

from jinfer.errors import JinferError
from jinfer.options.sampling import Sampling

FinishReason = Literal["stop", "length"]


class Guide(Protocol):
    """Narrows one request's choice of tokens. It runs only on the engine's thread, and its errors end that request.

    `allowed` is called once before each draw, and `accept` after it, unless the token ends the reply.
    """

    def allowed(self) -> np.ndarray | None:
        """int32 [ceil(vocabulary / 32)], where bit t % 32 of word t // 32 allows token t; None allows all."""

    def accept(self, token: int) -> None: ...


@dataclass(frozen=True)
class Request:
    """Generates up to `sampling.max_tokens` tokens. Logits are reported for the prompt from `logits_from` on."""

    prompt: tuple[int, ...]
    sampling: Sampling
    logits_from: int | None = None
    guide: Guide | None = None


@dataclass(frozen=True)
class Logprob:
    """A token's log-probability before any sampler, and the likeliest tokens in its place, as (id, logprob)."""

    token_id: int
    logprob: float
    top: tuple[tuple[int, float], ...]


@dataclass(frozen=True)
class Logits:
    """Of the next few tokens of the prompt."""

    rows: np.ndarray


@dataclass(frozen=True)
class Prefilled:
    """How far the prompt has come. It is sent when the request gets a slot, and after each step of its prefill."""

    total: int
    cached: int
    processed: int  # the cached tokens included
    seconds: float


@dataclass(frozen=True)
class Progress:
    """A drawn token, the end of the request, or both."""

    token_id: int | None
    logprob: Logprob | None
    finish_reason: FinishReason | None
    seconds: float  # since the engine began on the prompt
    cached: int  # tokens of the prompt that were not computed


# A request ends with an error, or with progress that has a finish reason.
Event = Prefilled | Logits | Progress | JinferError
