"""Matrices on their way to the GPU, and the work lists."""

import collections

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jinfer.backends.pallas import upload
from jinfer.weights.formats import BY_NAME
from pallas_kernels.formats import FORMATS
from pallas_kernels.jobs import make_jobs
from pallas_kernels.threads.buffer import Buffer
from pallas_kernels.tiling import TILE, layout_of, tile, tiled_shape
from tests.blocks import random_blocks
from tests.levels import backend_named, with_few_parts
from tests.ops.test_attention import Case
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
    device = jax.devices()[1]
    with jax.transfer_guard_device_to_device("disallow_explicit"):
        data = upload.upload(blocks, "Q6_K", 512, device)
    assert data.devices() == {device}
    np.testing.assert_array_equal(data, tile(blocks, "Q6_K", 512))


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.integers(0, 20), min_size=5, max_size=5), st.sampled_from([1, 4, 16]))
def test_jobs_cover_each_row_once(counts, size):
    ends = 3 + np.cumsum(counts)
    jobs = np.asarray(make_jobs(ends - counts, ends, size, -(-100 // size) + 4))
    assert (jobs[:, 2] - jobs[:, 1] <= size).all()
    found = [(group, row) for group, first, end, _ in jobs for row in range(first, end)]
    assert found == list(zip(np.repeat(range(5), counts), range(3, ends[-1]), strict=True))


@pytest.mark.parametrize("name", ["Q8_0", "Q6_K", "Q4_K"])
def test_a_warp_of_the_few_row_matmul_reads_consecutive_weights_and_each_once(name, monkeypatch):
    weights = matrix(name, 16, 2048)[0]
    read = Buffer.read
    loads = []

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


def readers(monkeypatch, size, piece):
    """Notes the blocks that read each piece of the buffer of this size."""
    read = Buffer.read
    found = collections.defaultdict(set)

    def note(buffer, threads, blocks, addresses, width):
        if buffer.size == size:
            for place, block in zip(addresses // piece, blocks, strict=True):
                found[place].add(block)
        return read(buffer, threads, blocks, addresses, width)

    monkeypatch.setattr(Buffer, "read", note)
    return found


def test_the_blocks_that_read_the_same_weights_are_neighbours(monkeypatch):
    tiles, size = tiled_shape("Q8_0", 40, 1024)
    found = readers(monkeypatch, tiles * size, size)
    product(normal(20, 1024), matrix("Q8_0", 40, 1024)[0], backend_named("ampere"))
    assert len(found) == 5 and all(len(blocks) == 3 == max(blocks) + 1 - min(blocks) for blocks in found.values())


def test_drafts_and_a_short_prefill_read_the_kv_cache_once_and_in_many_blocks(monkeypatch):
    backend = with_few_parts(backend_named("ampere"), stripe=1)
    case = Case((256,), heads=6, kv_heads=1, size=256, types=("f16", "f16"))
    cache = jax.block_until_ready(case.filled(backend))
    read = Buffer.read
    loads = []

    def note(buffer, threads, blocks, addresses, size):
        if buffer.size == cache.keys.data.nbytes:  # as the values have
            loads.extend((block, size) for block in blocks)
        return read(buffer, threads, blocks, addresses, size)

    monkeypatch.setattr(Buffer, "read", note)
    for rows, prefill, blocks in [(1, False, 4), (8, False, 4), (8, True, 2)]:
        loads.clear()
        case.step(backend, cache, [(0, 256 - rows, rows)], 8, prefill)
        assert sum(size for _, size in loads) == cache.keys.data.nbytes + cache.values.data.nbytes
        assert len({block for block, _ in loads}) == blocks


def test_the_blocks_that_read_the_same_page_are_neighbours(monkeypatch):
    backend = backend_named("ampere")
    case = Case((288,), types=("f32", "f16"))
    cache = jax.block_until_ready(case.filled(backend))
    found = readers(monkeypatch, cache.keys.data.nbytes, cache.keys.data[0, 0].nbytes)
    case.step(backend, cache, [(0, 285, 3)], 4, prefill=False)
    assert len(found) == 18 and all(len(blocks) == 3 == max(blocks) + 1 - min(blocks) for blocks in found.values())
