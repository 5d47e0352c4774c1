"""What an architecture's specs say of a header, and what must stay as it was released."""

import dataclasses
import re

import jax
import numpy as np
import pytest

import jinfer
from jinfer.models.arch.registry import model_spec
from jinfer.models.decoder import ModelCache, forward, select_sublayers
from jinfer.models.layers.base import CacheSize
from jinfer.models.loader import DefaultPlacement, WeightLoader
from jinfer.models.specs import LayerSpec
from jinfer.models.tensors import tensors_in
from jinfer.ops.batch import Chunk, pack
from jinfer.options.model import ModelOptions
from jinfer.weights.header import read_header

F16 = "f16", "f16"
TOKENS = list(range(20))
LLAMA = {
    "architecture": "llama",
    "vocab_size": 288,
    "context_length": 512,
    "width": 64,
    "ffn_width": 160,
    "heads": 4,
    "kv_heads": 2,
    "head_size": 16,
    "norm_epsilon": float(np.float32(1e-5)),
    "recurrent": (False, False),
    "draft_blocks": 0,
    "delta": None,
    "experts": None,
    "streams": None,
    "indexer": None,
    "ngrams": None,
}
QWEN = LLAMA | {"norm_epsilon": float(np.float32(1e-6))}
CONFIGS = {
    "llama": LLAMA,
    "qwen2": QWEN | {"architecture": "qwen2", "width": 96, "heads": 6},
    "qwen3": QWEN | {"architecture": "qwen3", "head_size": 32},
    "qwen3moe": {
        **QWEN,
        "architecture": "qwen3moe",
        "ffn_width": 0,
        "head_size": 32,
        "experts": {"count": 8, "used": 3, "width": 64},
    },
    "qwen35-mtp": {
        **QWEN,
        "architecture": "qwen35",
        "head_size": 64,
        "recurrent": (True, True, True, False, True),
        "draft_blocks": 1,
        "delta": {"key_heads": 2, "value_heads": 6, "head_size": 16, "taps": 4},
    },
    "qwen35moe": {
        **QWEN,
        "architecture": "qwen35moe",
        "ffn_width": 96,
        "head_size": 32,
        "recurrent": (True, True, True, False),
        "delta": {"key_heads": 2, "value_heads": 4, "head_size": 32, "taps": 4},
        "experts": {"count": 8, "used": 3, "width": 32},
    },
    "qwen4exp": {
        **QWEN,
        "architecture": "qwen4exp",
        "ffn_width": 64,
        "head_size": 64,
        "recurrent": (True, True, False, True),
        "delta": {"key_heads": 2, "value_heads": 4, "head_size": 32, "taps": 4},
        "experts": {"count": 8, "used": 3, "width": 64},
        "streams": {"count": 3, "rank": 32},
        "indexer": {"heads": 8, "head_size": 32, "budget": 12, "groups": (0, 0, 4, 0)},
        "ngrams": {
            "layer": 1,
            "multipliers": (3814663570305551, 3432172653101359, 5673930070103563),
            "moduli": (53, 59, 61, 67),
            "offsets": (0, 53, 112, 173),
            "head_size": 32,
            "taps": 4,
            "boundary": 254,
        },
    },
}


@pytest.mark.parametrize("name", CONFIGS)
def test_the_config_keeps_its_fields_and_values(tiny_file, name):
    config = dataclasses.asdict(jinfer.load(tiny_file(name)).config)
    assert list(config.items()) == list(CONFIGS[name].items())


def test_the_cache_keeps_its_layer_keys_and_the_order_of_its_arrays(tiny_file):
    """Saved conversations are these arrays' bytes, one after the other."""
    cache = model_spec(read_header(tiny_file("qwen4exp"))).cache_shapes(CacheSize(7, 5, ("q8_0", "f16")))
    assert (list(cache.kv), list(cache.states)) == ([2], [0, 1, 3])
    attention = ["int8[7, 2, 32, 64]", "float16[7, 2, 32, 2]", "float16[7, 2, 32, 64]"]
    indexer = ["float16[7, 32, 8]", "float16[7, 8, 4, 32]"]
    delta_net = ["float32[5, 3, 256]", "float32[5, 4, 32, 32]"]
    ngrams = ["int32[5, 2]", "float32[5, 9, 192]"]
    found = [f"{leaf.dtype}{list(leaf.shape)}" for leaf in jax.tree.leaves(cache)]
    assert found == attention + indexer + delta_net + ngrams + delta_net + delta_net


@pytest.mark.parametrize("name", ["llama-llama3", "qwen2", "qwen3moe", "qwen35moe", "qwen4exp"])
def test_a_spec_lists_the_files_tensors_from_the_header_alone(tiny_file, tmp_path, name):
    header = read_header(tiny_file(name))
    absent = {key: dataclasses.replace(tensor, path=tmp_path / "absent") for key, tensor in header.tensors.items()}
    spec = model_spec(dataclasses.replace(header, tensors=absent))
    assert sorted(tensor.name for tensor in tensors_in(spec.tensors())) == sorted(header.tensors)


def test_a_device_needs_the_ops_of_its_own_sublayers(tiny_file):
    spec = model_spec(read_header(tiny_file("qwen35moe", "q8_0")))

    def ops(sublayers, devices=1):
        return [str(op) for op in spec.sublayer_ops(sublayers, F16, devices)]

    assert ops([-1]) == ["matmul Q8_0"]
    assert ops([0]) == ["matmul Q8_0", "delta-net 32 4"]
    assert ops([1, 3]) == ["matmul F32", "matmul Q8_0", "experts"]
    assert ops([6]) == ["matmul Q8_0", "attention 32 2 f16 f16"]
    assert ops([6], devices=4) == ["matmul Q8_0", "attention 32 1 f16 f16"]  # each has a copy of a KV head


def run_layer(model, index, x):
    batch = pack([Chunk(TOKENS, 0, [0])], len(TOKENS), 1, 1, model.backend)
    shapes = model.spec.cache_shapes(CacheSize(1, 1, ("f32", "f32")))
    cache = model.backend.reserve(ModelCache({0: shapes.kv[index]}, {}))
    sublayers = range(2 * index if index else -1, 2 * index + 2)
    activations, _ = forward(select_sublayers(model.params, sublayers), cache, batch, x=x)
    return activations.hidden, batch.rows


def test_each_layer_takes_its_own_rope(tiny_file):
    first = jinfer.load(tiny_file("qwen3"))
    second = jinfer.load(tiny_file("qwen3"), override_kv="qwen3.rope.freq_base=float:10")
    hidden, _ = run_layer(first, 0, None)
    expected = first.params.head(*run_layer(second, 1, hidden))

    layers = first.spec.layers[0], LayerSpec(second.spec.layers[1].mixer, first.spec.layers[1].feed_forward)
    spec = dataclasses.replace(first.spec, layers=layers)
    loader = WeightLoader()
    params = loader.load(spec.prepare(loader, ModelOptions()), DefaultPlacement(first.backend))
    np.testing.assert_array_equal(first.apply(params, TOKENS), expected)
    assert np.abs(first.apply(first.params, TOKENS) - expected).max() > 0.1


def test_a_compiled_program_names_each_layer_and_sublayer(tiny_file):
    model = jinfer.load(tiny_file("qwen35moe"))
    text = jax.jit(model.apply).lower(model.params, np.array(TOKENS)).compile().as_text()
    mixers = ["layer_0/DeltaNet", "layer_1/DeltaNet", "layer_2/DeltaNet", "layer_3/Attention"]
    assert set(re.findall(r"layer_\d+/\w+", text)) == {*mixers, *(f"layer_{index}/MoE" for index in range(4))}
