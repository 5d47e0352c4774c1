"""What the executor reports to the engine. This module imports no JAX."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Logprob:
    """A token's log-probability before any sampler, and the likeliest tokens in its place, as (id, logprob)."""

    token_id: int
    logprob: float
    top: tuple[tuple[int, float], ...]
