"""What the executor reports to the engine. This module imports no JAX."""

import enum
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class Logprob:
    """A token's log-probability before any sampler, and the likeliest tokens in its place, as (id, logprob)."""

    token_id: int
    logprob: float
    top: tuple[tuple[int, float], ...]


class SampleFailure(enum.Enum):
    """Why no token could be sampled."""

    NOT_FINITE = enum.auto()
    NONE_ALLOWED = enum.auto()


class SampledTokens(NamedTuple):
    """What one step has given a sequence: the accepted draft tokens, and then one more token or a failure."""

    tokens: list[tuple[int, Logprob | None]]
    drafted: int = 0
    accepted: int = 0
    failure: SampleFailure | None = None


class NotFiniteError(Exception):
    """A step has given values that are not finite. They come before any sampler, so no option can be their cause."""
