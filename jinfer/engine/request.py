"""What every adapter submits to the engine, and the events that it gets back."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from jinfer.errors import JinferError
from jinfer.options.sampling import Sampling

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Request:
    """Generates up to `sampling.max_tokens` tokens. Logits are reported for the prompt from `logits_from` on."""

    prompt: tuple[int, ...]
    sampling: Sampling
    logits_from: int | None = None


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
class Progress:
    """A drawn token, the end of the request, or both."""

    token_id: int | None
    logprob: Logprob | None
    finish_reason: FinishReason | None
    seconds: float  # since the engine began on the prompt
    cached: int  # tokens of the prompt that were not computed


# A request ends with an error, or with progress that has a finish reason.
Event = Logits | Progress | JinferError
