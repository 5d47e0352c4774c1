"""Paged attention, against softmax attention in NumPy."""

import dataclasses
import functools

import gguf
import jax
import numpy as np
import pytest

from jinfer.ops.attention import CAUSAL, AttentionMask, attend, store_kv
from jinfer.ops.batch import Chunk, pack
from jinfer.ops.kv_cache import kv_cache_shapes, pages_for
from jinfer.ops.matrix import RMSNorm
from jinfer.ops.rope import Rope, rotation_of
from tests.levels import is_pallas, with_few_parts


@functools.partial(jax.jit, static_argnums=(7, 8))
def step(q, k, v, norms, rope, cache, batch, gated, mask):
    return attend(q, k, v, norms, rotation_of(rope, batch), cache, batch, gated, mask)


def stored(x, type):
    """Rounds `x` as a KV cache of this type does, by the `gguf` package."""
    type = gguf.GGMLQuantizationType[type.upper()]
    return gguf.dequantize(gguf.quantize(x.astype(np.float32), type), type)


@dataclasses.dataclass
class Case:
    """Some sequences, on shuffled pages of a KV cache that is full of NaN."""

    lengths: tuple
    heads: int = 6
    kv_heads: int = 2
    size: int = 64
    pairs: int = 32
    interleaved: bool = False
    types: tuple = ("f32", "f32")
    gated: bool = False
    mask: AttentionMask = CAUSAL

    def __post_init__(self):
        rng = np.random.default_rng(0)
        counts = self.heads * (1 + self.gated), self.kv_heads, self.kv_heads
        self.inputs = [[rng.standard_normal((n, h * self.size), np.float32) for h in counts] for n in self.lengths]
        self.norms = [RMSNorm(rng.uniform(0.5, 2, self.size).astype(np.float32), 1e-6) for _ in range(2)]
        self.rope = Rope(
            np.geomspace(1, 1e-3, self.pairs, dtype=np.float32), np.zeros(self.pairs, "i4"), 1.1, self.interleaved
        )
        self.pages = sum(map(pages_for, self.lengths))
        self.tables = np.split(rng.permutation(self.pages), np.cumsum([pages_for(n) for n in self.lengths]))

    def unwritten(self):
        shapes = kv_cache_shapes(self.pages, self.kv_heads, self.size, self.types)
        return jax.tree.map(
            lambda x: np.full(x.size * x.dtype.itemsize, 255, "u1").view(x.dtype).reshape(x.shape), shapes
        )

    def batch(self, backend, taken, size, prefill=True):
        """Returns q, k, v and the batch for some (sequence, position, count)."""
        batch = pack([Chunk([0] * n, at, self.tables[s]) for s, at, n in taken], size, 4, self.pages, backend, prefill)
        qkv = [np.concatenate([self.inputs[s][i][at : at + n] for s, at, n in taken]) for i in range(3)]
        return *(np.pad(x, ((0, size - len(x)), (0, 0)), constant_values=np.nan) for x in qkv), batch

    def filled(self, backend):
        """Returns the KV cache with all keys and values in it."""
        _, k, v, batch = self.batch(backend, [(s, 0, n) for s, n in enumerate(self.lengths)], sum(self.lengths))
        return jax.jit(store_kv)(k, v, self.norms[1], rotation_of(self.rope, batch), self.unwritten(), batch)

    def step(self, backend, cache, taken, size, prefill=True):
        *qkv, batch = self.batch(backend, taken, size, prefill)
        out, cache = step(*qkv, self.norms, self.rope, cache, batch, self.gated, self.mask)
        return [np.asarray(out)[row : row + n] for row, n, _, _ in batch.spans[: len(taken)]], cache

    def run(self, backend, steps):
        """Each step says how many more tokens of each sequence it takes."""
        cache = self.unwritten()
        done = [0] * len(self.lengths)
        outputs = [[] for _ in self.lengths]
        for counts in steps:
            taken = [(s, done[s], count) for s, count in enumerate(counts) if count]
            outs, cache = self.step(backend, cache, taken, max(map(sum, steps)) + 3)
            for (s, _, n), out in zip(taken, outs, strict=True):
                outputs[s].append(out)
                done[s] += n
        assert tuple(done) == self.lengths
        return [np.concatenate(parts) for parts in outputs]

    def expected(self, sequence):
        """Where the mask is not causal, this holds for a span that ends with the sequence."""
        n = self.lengths[sequence]
        q, k, v = (x.reshape(n, -1, self.size).astype(np.float64) for x in self.inputs[sequence])
        q, gates = (q[:, ::2], 1 / (1 + np.exp(-q[:, 1::2].reshape(n, -1)))) if self.gated else (q, 1)
        phases = 1.1 * np.exp(1j * np.outer(np.arange(n, dtype=np.float32), self.rope.frequencies).astype(np.float64))
        first = np.arange(self.pairs) * (2 if self.interleaved else 1)
        second = first + (1 if self.interleaved else self.pairs)
        for x, norm in zip((q, k), self.norms, strict=True):
            x *= norm.weight / np.sqrt((x * x).mean(-1, keepdims=True) + norm.epsilon)
            rotated = (x[..., first] + 1j * x[..., second]) * phases[:, None]
            x[..., first] = rotated.real
            x[..., second] = rotated.imag
        k, v = (
            stored(x, type).astype(np.float64).repeat(self.heads // self.kv_heads, axis=1)
            for x, type in zip((k, v), self.types, strict=True)
        )
        behind = np.arange(n)[:, None] - np.arange(n)
        seen = ((behind >= 0) | (not self.mask.causal)) & (behind < (self.mask.window or n))
        scores = np.where(seen, q.transpose(1, 0, 2) @ k.transpose(1, 2, 0) / np.sqrt(self.size), -np.inf)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        out = weights / weights.sum(-1, keepdims=True) @ v.transpose(1, 0, 2)
        return out.transpose(1, 0, 2).reshape(n, -1) * gates


@pytest.mark.parametrize(
    "shape",
    [
        {},
        {"heads": 3, "kv_heads": 3, "size": 128, "pairs": 64, "interleaved": True},
        {"heads": 11, "kv_heads": 1, "size": 72, "pairs": 8},
        {"size": 10, "pairs": 3, "interleaved": True, "types": ("f16", "f32")},
        {"size": 256, "types": ("f16", "bf16")},
        {"types": ("bf16", "f16"), "gated": True},
        {"types": ("q8_0", "q4_0"), "size": 96, "heads": 4},
        {"types": ("q4_0", "q8_0"), "size": 256, "gated": True},
        {"types": ("q8_0", "q8_0"), "size": 128, "heads": 12, "kv_heads": 1},
        {"types": ("q4_0", "q4_0")},
    ],
    ids=str,
)
def test_prefill_and_decode_side_by_side(backend, shape):
    case = Case((70, 34, 1), **shape)
    # A key that lies between two 16-bit numbers may round either way.
    tolerance = max({"bf16": 1e-2, "f16": 1e-3}.get(type, 2e-5) for type in case.types)
    on_tensor_cores = 6e-2 if "bf16" in case.types else 1e-2  # which round queries and weights to 16 bits
    in_16_bits = is_pallas(backend) and "f32" not in case.types
    outs = case.run(backend, [(31, 0, 0), (1, 32, 0), (37, 1, 0), (1, 1, 1)])
    for sequence, out in enumerate(outs):
        expected = case.expected(sequence)
        np.testing.assert_allclose(out, expected, atol=on_tensor_cores if in_16_bits else tolerance)
        np.testing.assert_allclose(out[-1], expected[-1], atol=max(tolerance, 2e-3) if in_16_bits else tolerance)


def test_a_context_of_several_segments(backend):
    type = "f16" if is_pallas(backend) else "f32"  # the tensor cores have the longest stripes
    case = Case((1100,), heads=2, kv_heads=1, types=(type, type))
    (out,) = case.run(backend, [(500,), (520,), (9,), (70,), (1,)])
    np.testing.assert_allclose(out, case.expected(0), atol=1e-2 if type == "f16" else 2e-5)


@pytest.mark.parametrize(("heads", "types"), [(2, ("f16", "f16")), (10, ("q8_0", "q4_0"))])
def test_the_bits_depend_on_neither_chunks_nor_neighbours_nor_threads(native, heads, types):
    case = Case((1040, 530), heads=heads, types=types)
    whole = case.run(dataclasses.replace(native, threads=1), [(1040, 0), (0, 530)])
    cuts = [(1, 31), (30, 1), (1, 1), (1, 476), (477, 5), (1, 1), (1, 1), (1, 3), (507, 4), (7, 6), (1, 0), (12, 1)]
    for threads in (1, 2, 7):
        for ours, theirs in zip(case.run(dataclasses.replace(native, threads=threads), cuts), whole, strict=True):
            np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize(
    "shape",
    [
        {"types": ("f16", "f16"), "size": 128},
        {"types": ("q8_0", "q4_0")},
        {"types": ("f32", "f32")},
        {"types": ("f16", "f16"), "mask": AttentionMask(window=140)},
    ],
    ids=str,
)
def test_a_row_has_the_same_bits_in_any_prefill_and_in_decoding(exact, shape):
    exact = with_few_parts(exact)
    case = Case((300, 40), heads=3, kv_heads=1, **shape)
    (whole,), cache = case.step(exact, case.unwritten(), [(0, 0, 300)], 300)
    np.testing.assert_allclose(whole, case.expected(0), atol=1e-2)
    _, cache = case.step(exact, cache, [(1, 0, 40)], 300)
    for at, count in [(0, 1), (31, 2), (50, 37), (127, 1), (120, 20), (250, 37), (299, 1)]:
        for prefill in (True, False):
            (_, out), _ = case.step(exact, cache, [(1, 37, 3), (0, at, count)], 40, prefill)
            np.testing.assert_array_equal(out, whole[at : at + count])


@pytest.mark.parametrize(
    "mask", [AttentionMask(False), AttentionMask(False, 6), AttentionMask(False, 32), AttentionMask(True, 545)], ids=str
)
def test_a_mask_and_the_pages_that_it_hides(decoder, mask):
    case = Case((1061, 37, 5), heads=4, mask=mask)
    cache = jax.tree.map(np.array, case.filled(decoder))
    taken = [(0, 1053, 8), (1, 30, 7), (2, 0, 5)]
    hidden = case.tables[0][: (1053 + 1 - mask.window) // 32 if mask.window else 0]
    cache.keys.data[hidden] = cache.values.data[hidden] = np.nan
    for (sequence, at, _), out in zip(taken, case.step(decoder, cache, taken, 32, prefill=False)[0], strict=True):
        np.testing.assert_allclose(out, case.expected(sequence)[at:], atol=2e-5)


def test_the_bits_in_a_window_depend_on_neither_chunks_nor_threads(native):
    case = Case((1100,), heads=2, kv_heads=1, mask=AttentionMask(window=530))
    (whole,) = case.run(dataclasses.replace(native, threads=1), [(1100,)])
    np.testing.assert_allclose(whole, case.expected(0), atol=2e-5)
    np.testing.assert_array_equal(case.run(native, [(500,), (20,), (515,), (1,), (12,), (1,), (51,)])[0], whole)


def test_storing_leaves_the_kv_cache_that_attending_leaves_and_skips_gaps(decoder):
    case = Case((40, 9, 34), types=("q8_0", "f16"))
    _, k, v, batch = case.batch(decoder, [(0, 0, 40), (1, 0, 9), (2, 0, 34)], 90)
    batch.spans[:2, 1] = 35, 0
    ours = jax.jit(store_kv)(k, v, case.norms[1], jax.jit(rotation_of)(case.rope, batch), case.unwritten(), batch)
    _, theirs = case.step(decoder, case.unwritten(), [(0, 0, 35), (2, 0, 34)], 90)
    assert [np.asarray(x).tobytes() for x in jax.tree.leaves(ours)] == [
        np.asarray(x).tobytes() for x in jax.tree.leaves(theirs)
    ]


def test_a_row_that_verifies_has_the_bits_that_it_has_alone(exact):
    exact = with_few_parts(exact)
    case = Case((530, 40), heads=4, types=("f16", "f16"), gated=True)
    cache = case.filled(exact)
    alone = {at: case.step(exact, cache, [(0, at, 1)], 1, prefill=False)[0][0][0] for at in (510, 511, 512)}
    for size in (4, 16, 32):  # the rows cross into another page, and segment
        start = 512 - size // 2
        (together, _), _ = case.step(exact, cache, [(0, start, size - 1), (1, 39, 1)], size, prefill=False)
        np.testing.assert_array_equal(together[[at - start for at in alone]], list(alone.values()))


@pytest.mark.parametrize("type", ["f16", "bf16"])
def test_values_are_rounded_as_numpy_rounds_them(backend, type):
    case = Case((1,), heads=64, kv_heads=64, types=("f32", type))
    every = np.arange(0, 0x7BFF, 31, dtype=np.uint16)[:1024]
    low, high = (bits.view(np.float16).astype(np.float32) for bits in (every, every + 1))
    case.inputs[0][2][0] = np.concatenate([low, -(low + high) / 2, (low + high) / 2.0001, (low + high) / 1.9999])
    np.testing.assert_array_equal(case.run(backend, [(1,)])[0], stored(case.inputs[0][2], type))
