"""Sparse attention and its indexer, against a statement of them in NumPy."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

from jinfer.ops.attention import attend, store_kv
from jinfer.ops.batch import Chunk, pack
from jinfer.ops.indexer import choose_groups, store_index_keys
from jinfer.ops.kv_cache import PAGE_TOKENS, kv_cache_shapes, pages_for
from jinfer.ops.matrix import RMSNorm
from jinfer.ops.rope import Rope, rotation_of
from tests.levels import is_pallas, with_few_parts
from tests.ops.test_attention import stored


@functools.partial(jax.jit, static_argnums=5)
def step(inputs, norms, rope, cache, batch, budget):
    rotation = rotation_of(rope, batch)
    chosen, index = choose_groups(*inputs[3:], norms[2:], rotation, cache.index, batch, budget)
    out, cache = attend(*inputs[:3], norms[:2], rotation, cache.replace(index=index), batch, True, chosen=chosen)
    return out, chosen, cache


@jax.jit
def store(inputs, norms, rope, cache, batch):
    rotation = rotation_of(rope, batch)
    index = store_index_keys(inputs[4], norms[3], rotation, cache.index, batch)
    return store_kv(*inputs[1:3], norms[1], rotation, cache.replace(index=index), batch)


@dataclasses.dataclass
class Case:
    """Some sequences, on shuffled pages of a KV cache that is full of NaN. Coordinates differ from positions."""

    lengths: tuple
    heads: int = 6
    kv_heads: int = 2
    size: int = 64
    pairs: int = 8
    interleaved: bool = False
    types: tuple = ("f32", "f32")
    index_heads: int = 4
    index_size: int = 32
    group: int = 4
    budget: int = 24

    def __post_init__(self):
        rng = np.random.default_rng(0)
        widths = [h * self.size for h in (2 * self.heads, self.kv_heads, self.kv_heads)]
        widths += [self.index_heads * self.index_size, self.index_size]
        self.inputs = [[rng.standard_normal((n, width), np.float32) for width in widths] for n in self.lengths]
        self.coordinates = [rng.integers(50, size=(n, 3)) for n in self.lengths]
        self.norms = [
            RMSNorm(rng.uniform(0.5, 2, n).astype("f4"), 1e-6) for n in [self.size] * 2 + [self.index_size] * 2
        ]
        axes = np.arange(self.pairs, dtype="i4") % 3
        self.rope = Rope(np.geomspace(1, 1e-2, self.pairs, dtype="f4"), axes, 1.1, self.interleaved)
        self.pages = sum(map(pages_for, self.lengths))
        self.most = self.budget // self.group
        self.tables = np.split(rng.permutation(self.pages), np.cumsum([pages_for(n) for n in self.lengths]))

    def unwritten(self):
        shapes = kv_cache_shapes(self.pages, self.kv_heads, self.size, self.types, (self.index_size, self.group))
        return jax.tree.map(
            lambda x: np.full(x.size * x.dtype.itemsize, 255, "u1").view(x.dtype).reshape(x.shape), shapes
        )

    def arguments(self, backend, cache, taken, size, prefill=True):
        """Returns the arguments of `step` for some (sequence, position, count)."""
        batch = pack([Chunk([0] * n, at, self.tables[s]) for s, at, n in taken], size, 4, self.pages, backend, prefill)
        batch.coordinates[: batch.rows.count] = np.concatenate([self.coordinates[s][at : at + n] for s, at, n in taken])
        inputs = [np.concatenate([self.inputs[s][i][at : at + n] for s, at, n in taken]) for i in range(5)]
        inputs = [np.pad(x, ((0, size - len(x)), (0, 0)), constant_values=np.nan) for x in inputs]
        return inputs, tuple(self.norms), self.rope, cache, batch

    def filled(self, backend):
        taken = [(s, 0, n) for s, n in enumerate(self.lengths)]
        return store(*self.arguments(backend, self.unwritten(), taken, sum(self.lengths)))

    def step(self, backend, cache, taken, size, prefill=True):
        """Returns each token's output and its groups, by span, and the KV cache."""
        arguments = self.arguments(backend, cache, taken, size, prefill)
        out, chosen, cache = step(*arguments, self.budget)
        out = np.asarray(out)
        chosen = np.asarray(chosen)
        spans = arguments[-1].spans[: len(taken)]
        return [
            [(out[row + i].tolist(), chosen[row + i, : (at + i + 1) // self.group].tolist()) for i in range(n)]
            for row, n, at, _ in spans
        ], cache

    def run(self, backend, steps):
        """Each step says how many more tokens of each sequence it takes."""
        cache = self.unwritten()
        results = [[] for _ in self.lengths]
        for counts in steps:
            taken = [(s, len(results[s]), count) for s, count in enumerate(counts) if count]
            found, cache = self.step(backend, cache, taken, max(map(sum, steps)) + 3)
            for (s, _, _), own in zip(taken, found, strict=True):
                results[s] += own
        assert tuple(map(len, results)) == self.lengths
        return results

    def rotated(self, x, norm, coordinates):
        """Applies a norm and RoPE to x [tokens, heads, size]."""
        x = x * norm.weight / np.sqrt((x * x).mean(-1, keepdims=True) + norm.epsilon)
        first = np.arange(self.pairs) * (2 if self.interleaved else 1)
        second = first + (1 if self.interleaved else self.pairs)
        angles = coordinates[:, None, self.rope.axes].astype("f4") * self.rope.frequencies
        pairs = (x[..., first] + 1j * x[..., second]) * 1.1 * np.exp(1j * angles.astype("f8"))
        x[..., first] = pairs.real
        x[..., second] = pairs.imag
        return x

    def scores(self, sequence):
        """Returns the indexer's scores, [tokens, groups]."""
        q, k = (x.astype("f8") for x in self.inputs[sequence][3:])
        coordinates = self.coordinates[sequence]
        whole = len(k) // self.group * self.group
        means = k[:whole].reshape(-1, self.group, 1, self.index_size).mean(axis=1)
        keys = self.rotated(means, self.norms[3], coordinates[: whole : self.group])[:, 0]
        queries = self.rotated(q.reshape(len(q), -1, self.index_size), self.norms[2], coordinates)
        return np.maximum(queries @ keys.T, 0).sum(axis=1) / np.sqrt(self.index_size)

    def check(self, sequence, results, tolerance):
        """Checks the sequence's last tokens. A 16-bit index may choose other groups that score nearly as well."""
        n = self.lengths[sequence]
        coordinates = self.coordinates[sequence]
        q, k, v = (x.reshape(n, -1, self.size).astype("f8") for x in self.inputs[sequence][:3])
        gates = 1 / (1 + np.exp(-q[:, 1::2]))
        q = self.rotated(q[:, ::2], self.norms[0], coordinates)
        k, v = (
            stored(x, type).astype("f8").repeat(self.heads // self.kv_heads, axis=1)
            for x, type in zip((self.rotated(k, self.norms[1], coordinates), v), self.types, strict=True)
        )
        for t, (out, chosen), scores in zip(
            range(n - len(results), n), results, self.scores(sequence)[-len(results) :], strict=True
        ):
            complete = (t + 1) // self.group
            best = sorted(np.argsort(-scores[:complete], kind="stable")[: self.most])
            if self.types[0] == "f32":
                assert chosen == best
            assert chosen == sorted(set(chosen) & set(range(complete)))
            np.testing.assert_allclose(np.sort(scores[chosen]), np.sort(scores[best]), atol=2e-2)
            seen = [p for p in range(t + 1) if p // self.group in {*chosen, complete}]
            weights = np.exp(np.einsum("hd,phd->hp", q[t], k[seen]) / np.sqrt(self.size))
            expected = np.einsum("hp,phd->hd", weights / weights.sum(axis=1, keepdims=True), v[seen]) * gates[t]
            np.testing.assert_allclose(out, expected.ravel(), atol=tolerance)


def check_side_by_side(backend, **shape):
    case = Case((102, 34, 1), **shape)
    # A key that lies between two 16-bit numbers may round either way, and tensor cores round queries and weights too.
    tolerance = max({"bf16": 1e-2, "f16": 2e-3}.get(type, 2e-5) for type in case.types)
    if is_pallas(backend):
        tolerance = 6e-2 if "bf16" in case.types else 1e-2
    for sequence, results in enumerate(case.run(backend, [(31, 0, 0), (1, 30, 0), (69, 3, 0), (1, 1, 1)])):
        case.check(sequence, results, tolerance)


def test_prefill_and_decode_side_by_side_and_among_equal_scores_the_earlier_group_wins(backend):
    shape = {"index_heads": 1, "budget": 64}  # one head gives half of all groups the score 0
    scores = Case((102, 34, 1), **shape).scores(0)
    assert sum((own[: (t + 1) // 4] > 0).sum() < 16 < t // 4 for t, own in enumerate(scores)) > 20
    check_side_by_side(backend, **shape)


def test_quantized_keys_in_pairs(decoder):
    check_side_by_side(decoder, heads=2, index_heads=5, group=2, budget=37, types=("q4_0", "q8_0"))


@pytest.mark.parametrize(
    "shape",
    [
        {"heads": 12, "kv_heads": 1, "size": 256, "index_size": 128, "pairs": 32, "types": ("q8_0", "f16")},
        {"heads": 13, "kv_heads": 1, "size": 10, "index_size": 6, "pairs": 3, "interleaved": True, "group": 1},
        {"size": 72, "group": 32, "budget": 32, "index_heads": 7, "types": ("f16", "bf16")},
        {"group": 8, "budget": 4096, "types": ("bf16", "q4_0")},
    ],
    ids=str,
)
def test_other_shapes(native, shape):
    check_side_by_side(native, **shape)


def test_only_the_chosen_groups_of_a_long_context_are_read(decoder):
    case = Case((2303,), heads=2, kv_heads=1, budget=300)
    cache = jax.tree.map(np.array, case.filled(decoder))
    (results,), _ = case.step(decoder, cache, [(0, 2299, 4)], 4, prefill=False)
    case.check(0, results, 2e-5)
    wanted = {group for _, chosen in results for group in chosen}
    page, slot = np.divmod([p for p in range(2299) if p // 4 not in wanted], PAGE_TOKENS)
    cache.keys.data[case.tables[0][page], :, slot] = cache.values.data[case.tables[0][page], :, slot] = np.nan
    assert len(page) > 1200 and case.step(decoder, cache, [(0, 2299, 4)], 4, prefill=False)[0] == [results]


@pytest.mark.parametrize(("heads", "types"), [(2, ("f16", "f16")), (26, ("q8_0", "q4_0"))])
def test_the_bits_depend_on_neither_chunks_nor_neighbours_nor_threads(native, heads, types):
    case = Case((420, 150), heads=heads, types=types, size=32, budget=280)
    whole = case.run(dataclasses.replace(native, threads=1), [(420, 0), (0, 150)])
    cuts = [(1, 31), (30, 1), (1, 1), (1, 96), (247, 5), (1, 1), (1, 1), (1, 3), (117, 4), (7, 6), (1, 0), (12, 1)]
    for threads in (1, 2, 7):
        assert case.run(dataclasses.replace(native, threads=threads), cuts) == whole


def test_a_row_has_the_same_bits_in_any_prefill_and_in_decoding(exact):
    exact = with_few_parts(exact, stripe=1)
    case = Case((190,), heads=2, kv_heads=1, types=("f16", "f16"), budget=160)
    cache = case.filled(exact)
    (whole,), _ = case.step(exact, cache, [(0, 150, 40)], 40)
    for at, count in [(157, 5), (189, 1)]:
        (decoded,), _ = case.step(exact, cache, [(0, at, count)], 5, prefill=False)
        assert decoded == whole[at - 150 :][:count]


def test_a_sequence_goes_on_from_any_token_after_others_took_its_place(exact):
    """As after rejected drafts, or a cache hit inside a page. Verifying has the bits of decoding beside a prefill."""
    case, other = (Case((70,), types=("f16", "f16")) for _ in range(2))
    cache = case.filled(exact)
    alone = [case.step(exact, cache, [(0, at, 1), (0, 0, 9)], 10)[0][0][0] for at in range(60, 70)]
    for at in (63, 62, 61, 60):
        other.coordinates[0][at:] += 3
        for x in other.inputs[0]:
            x[at:] *= -1.5
        (wrong,), spoilt = other.step(exact, cache, [(0, at, 70 - at)], 10, prefill=False)
        assert wrong[-1][1] != alone[-1][1]
        assert case.step(exact, spoilt, [(0, at, 70 - at)], 10, prefill=False)[0] == [alone[at - 60 :]]


def test_storing_leaves_the_kv_cache_that_attending_leaves_and_skips_gaps(native):
    case = Case((40, 9, 34), types=("q8_0", "f16"))
    arguments = case.arguments(native, case.unwritten(), [(0, 0, 40), (1, 0, 9), (2, 0, 34)], 90)
    arguments[-1].spans[:2, 1] = 35, 0
    _, theirs = case.step(native, case.unwritten(), [(0, 0, 35), (2, 0, 34)], 90)
    for ours, wanted in zip(*map(jax.tree.leaves, (store(*arguments), theirs)), strict=True):
        assert np.asarray(ours).tobytes() == np.asarray(wanted).tobytes()
