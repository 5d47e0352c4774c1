"""The one batch type. Prefill and decode are both a flat run of tokens, cut into one span for each sequence."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from flax import struct

from jinfer.ops.backend import Backend

Array = jax.Array | np.ndarray


class Rows(struct.PyTreeNode):
    """How many leading rows of a padded array are real, and who computes them. The other rows hold anything."""

    count: Array  # int32 []
    backend: Backend = struct.field(pytree_node=False)


class Batch(struct.PyTreeNode):
    tokens: Array  # int32 [T]
    coordinates: Array  # int32 [T, 3]: time, row and column, for RoPE; in text, all three are the position
    spans: Array  # int32 [S, 4]: first row, number of rows (0 where unused), first position, slot of the state
    pages: Array  # int32 [S, P]: each span's page table
    rows: Rows


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence, the position of the first, and the sequence's pages and state slot."""

    tokens: Sequence[int]
    position: int
    pages: Sequence[int]
    slot: int = 0


def pack(chunks: Sequence[Chunk], size: int, span_count: int, table_width: int, backend: Backend) -> Batch:
    """A batch of `size` rows on the host."""
    tokens, coordinates = np.zeros(size, np.int32), np.zeros((size, 3), np.int32)
    spans, pages = np.zeros((span_count, 4), np.int32), np.zeros((span_count, table_width), np.int32)
    row = 0
    for index, chunk in enumerate(chunks):
        count = len(chunk.tokens)
        tokens[row : row + count] = chunk.tokens
        coordinates[row : row + count] = np.arange(chunk.position, chunk.position + count)[:, None]
        spans[index] = row, count, chunk.position, chunk.slot
        pages[index, : len(chunk.pages)] = chunk.pages
        row += count
    return Batch(tokens, coordinates, spans, pages, Rows(np.array(row, np.int32), backend))
