"""The one batch type. Prefill and decode are both a flat run of tokens, with one span of rows for each sequence."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

Array = jax.Array | np.ndarray


class BatchRows(struct.PyTreeNode):
    """Says how many leading rows of a padded array are real, and which back end computes them.

    The other rows hold anything. A GPU has other kernels for a prefill than for the rows that decode, so the decoding
    rows come first. Where `decoding` is None, all rows decode.
    """

    count: Array  # int32 []
    backend: Any = struct.field(pytree_node=False)  # a `Backend`, whose methods take this class
    decoding: Array | None = None  # int32 []
    most_decoding: int = struct.field(pytree_node=False, default=0)

    def decoding_rows(self, size: int) -> tuple[Array, int]:
        """Returns how many of `size` rows decode, and the static limit of that number."""
        if self.decoding is None:
            return self.count, size
        return self.decoding, self.most_decoding

    def repeated(self, times: int) -> "BatchRows":
        """Describes an array in which each row has become so many rows."""
        decoding = None if self.decoding is None else self.decoding * times
        return BatchRows(self.count * times, self.backend, decoding, self.most_decoding * times)


class Batch(struct.PyTreeNode):
    """T rows of tokens in S spans.

    `spans` is packed as the kernels read it, and the properties name its columns. A tentative span holds unverified
    draft tokens: it reads its recurrent state and leaves that as it was. Its slot is stored as ~slot.
    """

    tokens: Array  # int32 [T]
    coordinates: Array  # int32 [T, 3]: time, row and column, for RoPE; without images, all are the position
    spans: Array  # int32 [S, 4]
    pages: Array  # int32 [S, P]: each span's page table
    rows: BatchRows

    @property
    def backend(self) -> Any:
        return self.rows.backend

    @property
    def first_rows(self) -> jax.Array:
        return jnp.asarray(self.spans)[:, 0]

    @property
    def row_counts(self) -> jax.Array:
        """The rows of each span. An unused span has none."""
        return jnp.asarray(self.spans)[:, 1]

    @property
    def start_positions(self) -> jax.Array:
        return jnp.asarray(self.spans)[:, 2]

    @property
    def state_slots(self) -> jax.Array:
        stored = jnp.asarray(self.spans)[:, 3]
        return jnp.maximum(stored, ~stored)

    @property
    def is_tentative(self) -> jax.Array:
        return jnp.asarray(self.spans)[:, 3] < 0

    def with_spans(
        self,
        *,
        row_counts: Array | None = None,
        start_positions: Array | None = None,
        is_tentative: Array | bool | None = None,
    ) -> "Batch":
        """Returns the batch with these columns of `spans` replaced."""
        if row_counts is None:
            row_counts = self.row_counts
        if start_positions is None:
            start_positions = self.start_positions
        if is_tentative is None:
            is_tentative = self.is_tentative
        slots = self.state_slots
        stored = jnp.where(is_tentative, ~slots, slots)
        return self.replace(spans=jnp.stack([self.first_rows, row_counts, start_positions, stored], axis=1))

    def locate_rows(self) -> tuple[jax.Array, jax.Array]:
        """Returns each row's span and its position, both int32 [T]. The position of padding is -1."""
        first = self.first_rows
        row = jnp.arange(len(self.tokens))
        inside = (row[:, None] >= first) & (row[:, None] < first + self.row_counts)
        span = inside.argmax(axis=1)
        return span, jnp.where(inside.any(axis=1), row - first[span] + self.start_positions[span], -1)

    def locations(self) -> jax.Array:
        """Packs the results of `locate_rows` as int32 [T, 2], for the GPU kernels."""
        return jnp.stack(self.locate_rows(), axis=1)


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
    """The rows that replace the token embeddings where a batch holds images."""

    rows: Array  # float32 [T, D]
    mask: Array  # bool [T]

    def over(self, embeddings: jax.Array) -> jax.Array:
        return jnp.where(self.mask[:, None], self.rows, embeddings)


def count_decoding(chunks: Sequence[Chunk]) -> int:
    """Counts the leading chunks of one token."""
    return next((index for index, chunk in enumerate(chunks) if len(chunk.tokens) > 1), len(chunks))


def pack(
    chunks: Sequence[Chunk], size: int, span_count: int, table_width: int, backend: Any, prefill: bool = True
) -> Batch:
    """Packs chunks into a batch of `size` rows on the host. Without `prefill`, all rows take the decode kernels."""
    tokens = np.zeros(size, np.int32)
    coordinates = np.zeros((size, 3), np.int32)
    spans = np.zeros((span_count, 4), np.int32)
    pages = np.zeros((span_count, table_width), np.int32)
    row = 0
    for index, chunk in enumerate(chunks):
        count = len(chunk.tokens)
        tokens[row : row + count] = chunk.tokens
        coordinates[row : row + count] = np.arange(chunk.position, chunk.position + count)[:, None] + chunk.offsets
        spans[index] = row, count, chunk.position, ~chunk.slot if chunk.tentative else chunk.slot
        pages[index, : len(chunk.pages)] = chunk.pages
        row += count
    real = np.array(row, np.int32)
    if prefill and backend.has_prefill_kernels:
        rows = BatchRows(real, backend, np.array(count_decoding(chunks), np.int32), min(size, span_count))
    else:
        rows = BatchRows(real, backend)
    return Batch(tokens, coordinates, spans, pages, rows)


def pack_images(chunks: Sequence[Chunk], size: int, width: int) -> ImageEmbeddings:
    """Packs the chunks' image rows for a batch of `size` rows."""
    rows = np.zeros((size, width), np.float32)
    mask = np.zeros(size, bool)
    first = 0
    for chunk in chunks:
        for start, image in chunk.images:
            image_rows = slice(first + start, first + start + len(image))
            rows[image_rows] = image
            mask[image_rows] = True
        first += len(chunk.tokens)
    return ImageEmbeddings(rows, mask)
