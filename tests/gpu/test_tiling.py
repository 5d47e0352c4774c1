"""Matrices on their way to the card, and the work lists."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jinfer.ops.gpu import upload
from jinfer.weights.formats import BY_NAME
from pallas_kernels.formats import FORMATS
from pallas_kernels.jobs import cut
from pallas_kernels.threads.buffer import Buffer
from pallas_kernels.tiling import TILE, layout_of, tile, tiled_shape
from tests.blocks import random_blocks
from tests.levels import backend_named
from tests.ops.test_linear import matrix, normal, product


@pytest.mark.parametrize("name", FORMATS)
def test_a_matrix_stays_within_five_percent_of_its_bytes_and_mostly_in_128_bit_pieces(name):
    format = BY_NAME[name]
    assert (FORMATS[name].block_size, FORMATS[name].block_bytes) == (format.block_size, format.block_bytes)
    for columns in (512, 5120) + (640,) * (640 % format.block_size == 0):
        assert np.prod(tiled_shape(name, 1024, columns)) <= 1.05 * 1024 * format.size(columns)
    assert sum(piece.size for piece in layout_of(name, 5120).pieces if piece.size < 16) < 20


def test_bands_make_the_same_matrix(monkeypatch):
    monkeypatch.setattr(upload, "_BAND", 3 * TILE * 512)
    blocks = random_blocks("Q6_K", 61, 512)
    np.testing.assert_array_equal(upload.upload(blocks, "Q6_K", 512), tile(blocks, "Q6_K", 512))


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.integers(0, 20), min_size=5, max_size=5), st.sampled_from([1, 4, 16]))
def test_jobs_cover_each_row_once(counts, size):
    ends = 3 + np.cumsum(counts)
    jobs = np.asarray(cut(ends - counts, ends, size, -(-100 // size) + 4))
    assert (jobs[:, 2] - jobs[:, 1] <= size).all()
    found = [(group, row) for group, first, end, _ in jobs for row in range(first, end)]
    assert found == list(zip(np.repeat(range(5), counts), range(3, ends[-1]), strict=True))


@pytest.mark.parametrize("name", ["Q8_0", "Q6_K", "Q4_K"])
def test_a_warp_of_the_few_row_matmul_reads_consecutive_weights_and_each_once(name, monkeypatch):
    weights, read, loads = matrix(name, 16, 2048)[0], Buffer.read, []

    def note(buffer, threads, blocks, addresses, size):
        if buffer.size == np.prod(tiled_shape(name, 16, 2048)):
            loads.extend((size, warp) for warp in addresses.reshape(-1, 32))
        return read(buffer, threads, blocks, addresses, size)

    monkeypatch.setattr(Buffer, "read", note)
    product(normal(4, 2048), weights, backend_named("ampere"))
    assert all((np.diff(np.unique(warp)) == size).all() for size, warp in loads)
    total = sum(size * len(set(warp)) for size, warp in loads)
    assert total == np.prod(tiled_shape(name, 16, 2048))
    assert sum(512 for size, _ in loads if size == 16) > 0.85 * total
