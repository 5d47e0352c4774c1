"""The one batch type. Prefill and decode are both a flat run of tokens, cut into one span for each sequence."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jinfer.ops.backend import Backend

Array = jax.Array | np.ndarray


class BatchRows(struct.PyTreeNode):
    """How many leading rows of a padded array are real, and who computes them. The other rows hold anything.

    A GPU has other kernels for a prefill than for the rows that decode. Those come first; without a count, all do.
    """

    count: Array  # int32 []
    backend: Backend = struct.field(pytree_node=False)
    decoding: Array | None = None  # int32 []
    most_decoding: int = struct.field(pytree_node=False, default=0)

    def decoders(self, size: int) -> tuple[Array, int]:
        """How many of `size` rows decode, and how many may."""
        return (self.count, size) if self.decoding is None else (self.decoding, self.most_decoding)

    def repeated(self, times: int) -> "BatchRows":
        """Of an array in which each row has become so many."""
        decoding = None if self.decoding is None else self.decoding * times
        return BatchRows(self.count * times, self.backend, decoding, self.most_decoding * times)


class Batch(struct.PyTreeNode):
    tokens: Array  # int32 [T]
    coordinates: Array  # int32 [T, 3]: time, row and column, for RoPE; without images, all are the position
    spans: Array  # int32 [S, 4]: first row, number of rows (0 where unused), first position, slot of the state,
    # or ~slot if the span is tentative: it reads the state, and leaves it as it was
    pages: Array  # int32 [S, P]: each span's page table
    rows: BatchRows

    def places(self) -> jax.Array:
        """int32 [T, 2]: each row's span and position, which is -1 for padding."""
        first, count, start, _ = jnp.asarray(self.spans).T
        row = jnp.arange(len(self.tokens))
        inside = (row[:, None] >= first) & (row[:, None] < first + count)
        span = inside.argmax(axis=1)
        return jnp.stack([span, jnp.where(inside.any(axis=1), row - first[span] + start[span], -1)], axis=1)


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence, the position of the first, and the sequence's pages and state slot."""

    tokens: Sequence[int]
    position: int
    pages: Sequence[int]
    slot: int = 0
    tentative: bool = False
    offsets: np.ndarray | int = 0  # of the coordinates from the positions: int32 [tokens, 3], or one for all
    images: Sequence[tuple[int, np.ndarray]] = ()  # rows [n, D] in place of the embeddings, from a token on


class ImageEmbeddings(struct.PyTreeNode):
    """What replaces the embeddings of a batch."""

    rows: Array  # float32 [T, D]
    mask: Array  # bool [T]

    def over(self, embeddings: jax.Array) -> jax.Array:
        return jnp.where(self.mask[:, None], self.rows, embeddings)


def count_decoding(chunks: Sequence[Chunk]) -> int:
    return next((index for index, chunk in enumerate(chunks) if len(chunk.tokens) > 1), len(chunks))


def pack(
    chunks: Sequence[Chunk], size: int, span_count: int, table_width: int, backend: Backend, prefill: bool = True
) -> Batch:
    """A batch of `size` rows on the host. Its program has the kernels for a `prefill`, or only those for decoding."""
    tokens, coordinates = np.zeros(size, np.int32), np.zeros((size, 3), np.int32)
    spans, pages = np.zeros((span_count, 4), np.int32), np.zeros((span_count, table_width), np.int32)
    row = 0
    for index, chunk in enumerate(chunks):
        count = len(chunk.tokens)
        tokens[row : row + count] = chunk.tokens
        coordinates[row : row + count] = np.arange(chunk.position, chunk.position + count)[:, None] + chunk.offsets
        spans[index] = row, count, chunk.position, ~chunk.slot if chunk.tentative else chunk.slot
        pages[index, : len(chunk.pages)] = chunk.pages
        row += count
    kinds = (np.array(count_decoding(chunks), np.int32), min(size, span_count)) if prefill and backend.target else ()
    return Batch(tokens, coordinates, spans, pages, BatchRows(np.array(row, np.int32), backend, *kinds))


def overlay_of(chunks: Sequence[Chunk], size: int, width: int) -> ImageEmbeddings:
    rows, mask, first = np.zeros((size, width), np.float32), np.zeros(size, bool), 0
    for chunk in chunks:
        for start, own in chunk.images:
            places = slice(first + start, first + start + len(own))
            rows[places], mask[places] = own, True
        first += len(chunk.tokens)
    return ImageEmbeddings(rows, mask)
