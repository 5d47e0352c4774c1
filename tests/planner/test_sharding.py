"""What each device is given, and what cannot be split."""

import itertools
import re
from pathlib import Path

import gguf
import jax
import numpy as np
import psutil
import pytest

import jinfer
from benchmarks import synthetic, synthetic_dflash, synthetic_mixes, synthetic_vocabulary
from jinfer.models.arch.registry import model_spec
from jinfer.models.draft.drafters import choose_drafters
from jinfer.models.tensors import tensors_in
from jinfer.ops.matrix import WeightMatrix
from jinfer.planner.sharding import refusal
from jinfer.weights.header import Header, Tensor
from tests.planner.splits import loaded, over

NINE = synthetic._shape(32, 4096, 16, 4, 32, intermediate_size=12288)


def header_of(writer, weights):
    metadata = {
        key: np.array(x.value) if isinstance(x.value, list) else x.value for key, x in writer.kv_data[0].items()
    }
    tensors = {w.name: Tensor(w.name, w.shape, gguf.GGMLQuantizationType[type], Path(), 0) for w, type in weights}
    return Header(Path(), metadata | {"tokenizer.ggml.tokens": [""] * synthetic_vocabulary.SIZE}, tensors)


def share_of_one_in_two(tensors):
    assert refusal(tensors, 2) is None
    held = sum(tensor.format.size(np.prod(tensor.shard(2).shape)) for tensor in tensors)
    return held / sum(tensor.nbytes for tensor in tensors)


@pytest.mark.parametrize(
    ("shape", "mix"), [*itertools.product(["0.8B", "9B", "27B", "35B-A3B"], synthetic_mixes.DENSE)]
)
def test_real_models_divide_by_two(monkeypatch, shape, mix):
    monkeypatch.setitem(synthetic.SHAPES, "9B", NINE)
    header = header_of(*synthetic.describe(shape, mix, mtp=True))
    (mtp,) = choose_drafters(header, None, None)
    assert 0.5 <= share_of_one_in_two([*tensors_in(model_spec(header).tensors()), *mtp.tensors]) < 0.51


def test_the_real_dflash2_divides_by_two():
    target = header_of(*synthetic.describe("27B", "Q4", mtp=False))
    (dflash,) = choose_drafters(target, header_of(*synthetic_dflash.describe("Q4_K")), None)
    assert 0.5 <= share_of_one_in_two(dflash.tensors) < 0.65


@pytest.mark.parametrize(
    ("name", "type", "count", "cause"),
    [
        ("llama", "f32", 3, "its 4 attention heads do not divide by 3"),
        ("qwen2", "f32", 3, "its 160 feed-forward columns do not divide by 3"),
        ("qwen35", "f32", 4, "its 2 delta-net key heads do not divide by 4"),
        ("qwen3", "q8_0", 2, "'blk.0.ffn_down.weight' would be split every 80 columns, but Q8_0 has blocks of 32"),
    ],
)
def test_what_does_not_divide_is_refused_in_one_line(tiny_file, name, type, count, cause):
    with pytest.raises(jinfer.JinferError, match=f"^[^\n]*{re.escape(cause)}; use -sm layer$"):
        jinfer.LLM(tiny_file(name, type), **over(count))


def is_mapped(matrix, path):
    maps = [m.addr.split("-") for m in psutil.Process().memory_maps(grouped=False) if m.path == str(path)]
    starts = [shard.data.unsafe_buffer_pointer() for shard in matrix.data.addressable_shards]
    return all(any(int(low, 16) <= start < int(high, 16) for low, high in maps) for start in starts)


def matrices(tree):
    return [
        leaf
        for leaf in jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, WeightMatrix))
        if isinstance(leaf, WeightMatrix)
    ]


def test_only_slices_that_are_not_contiguous_leave_the_memory_map(tiny_file):
    path = tiny_file("wide", "q8_0")
    assert all(is_mapped(matrix, path) for matrix in matrices(loaded(path, device="CPU1")[0].params))
    params = loaded(path, **over(2))[0].params
    attention = params.layers[1].mixer
    w = params.layers[1].feed_forward
    assert all(is_mapped(matrix, path) for matrix in matrices([params.embedding, attention.qkv, w.up, params.head]))
    assert not any(is_mapped(matrix, path) for matrix in matrices([attention.output, w.down]))


def devices_of(tree):
    return {device.id for leaf in jax.tree.leaves(tree) for device in leaf.devices()}


def test_sublayers_lie_on_their_meshes_and_a_tied_head_has_a_copy(tiny_file):
    model, meshes, plan = loaded(tiny_file("qwen2"), device="CPU1,CPU2")
    params = model.params
    device_map = plan.device_map
    parts = [params.embedding, *(block for x in params.layers for block in (x.mixer, x.feed_forward)), params.head]
    for part, group in zip(parts, [device_map.embedding, *device_map.sublayers, device_map.head], strict=True):
        assert devices_of(part) == {device.id for device in meshes[group].devices}
    assert devices_of(params.head) == {2} != devices_of(params.embedding)


def test_drafters_elsewhere_share_one_copy_of_what_they_borrow(drafter_file):
    options = {"model_draft": drafter_file("dflash2"), "spec_type": "draft-mtp,draft-dflash2", "device_draft": "CPU3"}
    model, _, _ = loaded(drafter_file("hybrid-mtp"), **over(2), **options)
    first, second = model.drafters
    assert devices_of(model.drafters) == {3}
    assert first.embedding is second.embedding and first.head.output.weight is second.head.output.weight
    assert (first.embedding.shape, model.params.embedding.shape) == ((288, 64), (144, 64))
