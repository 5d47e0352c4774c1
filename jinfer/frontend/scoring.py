"""Computes the logits of given tokens, and how well they predict them."""

from collections.abc import Iterator, Sequence

import numpy as np

from jinfer.engine.engine import Engine
from jinfer.engine.request import Logits, Request
from jinfer.errors import JinferError
from jinfer.options.sampling import Sampling


def logit_rows(engine: Engine, tokens: Sequence[int], first: int = 0) -> Iterator[np.ndarray]:
    """Yields the logits of `tokens[first:]`, some rows at a time."""
    for event in engine.run(Request(tuple(tokens), Sampling(max_tokens=0, cache_prompt=False), logits_from=first)):
        if isinstance(event, JinferError):
            raise event
        if isinstance(event, Logits):
            yield event.rows


def surprisals(engine: Engine, tokens: Sequence[int], first: int) -> np.ndarray:
    """Returns -log p of each of `tokens[first:]`, given those before it."""
    rows = (row for some in logit_rows(engine, tokens[:-1], first - 1) for row in some)
    values = []
    for row, token in zip(rows, tokens[first:], strict=True):
        shifted = row - row.max()
        values.append(np.log(np.exp(shifted).sum(dtype=np.float64)) - shifted[token])
    return np.array(values)
