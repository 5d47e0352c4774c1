"""Hyper-connections and hashed n-grams: the kernels against the reference, and the table against Python's integers."""

import functools
import os

import gguf
import jax
import numpy as np
import psutil
import pytest

from jinfer.backends.base import ReferenceBackend
from jinfer.ops.batch import Chunk, pack
from jinfer.ops.hyper_connections import add_to_streams, blend_streams, open_streams, scaled_silu
from jinfer.ops.matrix import RMSNorm, WeightMatrix
from jinfer.ops.ngrams import Convolution, Hashes, HostTable, add_ngrams, embed_ngrams
from jinfer.ops.windows import slide
from jinfer.weights.formats import BY_NAME
from jinfer.weights.header import Tensor
from jinfer.weights.mapping import MappedRows
from tests import levels
from tests.blocks import random_blocks

STREAMS = 3
WIDTH = 85  # which no vector divides
LENGTH = 24
END = 248_044
RNG = np.random.default_rng(0)
X, KEYS, VALUE, INJECT, TAPS = (
    RNG.standard_normal(shape, np.float32)
    for shape in [(LENGTH, 255), (LENGTH, 255), (LENGTH, WIDTH), (STREAMS, 255), (4, 255)]
)
NORMS = tuple(RMSNorm(RNG.uniform(0.5, 1.5, 255).astype(np.float32), 1e-6) for _ in range(3))
TOKENS = [248_319, 5, END, 77, 200_000, END, END, 9, 0, 131_072, *RNG.integers(248_320, size=LENGTH - 10).tolist()]
# Each step is a first position, the rows that are run, and for a tentative step how many of them are accepted.
STEPS = [(0, 1, None), (1, 4, 0), (1, 2, None), (3, 12, 3), (6, 11, None), (17, 2, 2), (19, 5, None)]


def batch_of(backend, start, count, tentative=False):
    """The sequence has slot 1, and comes after a span of another, and one that is empty."""
    own = Chunk(TOKENS[start : start + count], start, [], 1, tentative)
    return pack([Chunk([3, 4], 0, [], 2), Chunk([], 5, [], 1), own], LENGTH + 4, 4, 1, backend)


def padded(x, start, count):
    return np.pad(x[start : start + count], ((2, LENGTH + 2 - count), (0, 0)), constant_values=0.5)


def in_steps(run, window, backend, steps):
    """`run` gives its result, the new window, and the rows that move that."""
    found = []
    for start, count, accepted in steps:
        result, window, rows = run(window, batch_of(backend, start, count, accepted is not None), start, count)
        if accepted is not None:
            window = _slide(window, rows, batch_of(backend, start, accepted))
        found.append(np.asarray(result)[2 : 2 + (count if accepted is None else accepted)])
    return np.concatenate(found)


_slide = jax.jit(slide)
_add_ngrams = jax.jit(add_ngrams)
_embed_ngrams = jax.jit(embed_ngrams, static_argnums=1)


@functools.cache
def with_ngrams(backend, steps):
    def run(window, batch, *rows):
        return _add_ngrams(*(padded(x, *rows) for x in (X, KEYS, VALUE)), Convolution(NORMS, TAPS), window, batch)

    return in_steps(run, np.full((3, 9, 255), np.nan, np.float32), backend, steps)


@jax.jit
def mixed(x, rows):
    y, shares = open_streams(x, NORMS[0], INJECT / 8, STREAMS, rows)
    return add_to_streams(x, shares, blend_streams(y, scaled_silu(y, 1.5, rows), STREAMS, rows), rows)


def test_mixing_matches_the_reference_and_is_the_same_in_any_batch(native):
    whole = np.asarray(mixed(X, batch_of(native, 0, LENGTH - 2).rows))
    np.testing.assert_allclose(whole, mixed(X, batch_of(ReferenceBackend(), 0, LENGTH).rows), rtol=0, atol=1e-5)
    np.testing.assert_array_equal(mixed(X[5:7], batch_of(native.with_threads(1), 0, 0).rows), whole[5:7])


def test_the_window_carries_ngrams_across_chunks_and_rejected_drafts(native):
    whole = with_ngrams(native, ((0, LENGTH, None),))
    np.testing.assert_array_equal(with_ngrams(native, tuple(STEPS)), whole)
    np.testing.assert_allclose(with_ngrams(ReferenceBackend(), tuple(STEPS)), whole, rtol=0, atol=2e-5)


@pytest.mark.parametrize("kernels", [*levels.NATIVE[:1], "reference"])
def test_a_table_of_the_real_size_is_read_by_rows(tmp_path, kernels):
    """The file is a hole of 28.8 GB, but for the rows that the tokens should find."""
    moduli = [20_000_003 + 10 * head for head in range(16)]
    multipliers = (23_703_573_157_769, 20_109_073_645_365, 8_052_911_324_071)
    offsets = np.cumsum([0, *moduli]).tolist()
    ids = []
    for t, token in enumerate(TOKENS):
        one = TOKENS[t - 1] if t > 0 else END
        two = TOKENS[t - 2] if t > 1 and one != END else END
        pair = token * multipliers[0] ^ one * multipliers[1]
        ids += [
            (pair if head < 8 else pair ^ two * multipliers[2]) % moduli[head] + offsets[head] for head in range(16)
        ]
    tensor = Tensor("table", (offsets[-1], 160), BY_NAME["IQ4_NL"].id, tmp_path / "table", 5024)
    rows = dict(zip(ids, random_blocks("IQ4_NL", len(ids), 160), strict=True))
    with tensor.path.open("wb") as file:
        file.truncate(tensor.offset + tensor.nbytes)
        for id, row in rows.items():
            os.pwrite(file.fileno(), row.tobytes(), tensor.offset + 90 * id)

    before = psutil.Process().memory_info().rss
    mapped = MappedRows(tensor)
    backend = levels.backend_named(kernels)
    table = HostTable(mapped)
    if backend.maps_weights:
        table = WeightMatrix(jax.device_put(mapped.data), tensor.format, tensor.shape, mapped.lead)
    hashes = Hashes(multipliers, tuple(moduli), tuple(offsets[:-1]), END)
    found = in_steps(
        lambda last, batch, *_: (*_embed_ngrams(table, hashes, last, batch), batch.tokens),
        np.full((3, 2), 12_345, np.int32),
        backend,
        STEPS,
    )
    wanted = gguf.dequantize(np.stack([rows[id] for id in ids]), gguf.GGMLQuantizationType.IQ4_NL)
    np.testing.assert_array_equal(found, wanted.reshape(LENGTH, -1))
    assert psutil.Process().memory_info().rss - before < 1 << 30
