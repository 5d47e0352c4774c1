"""Tensor parallelism on virtual devices gives what one device gives."""

import functools
import itertools
import re

import gguf
import numpy as np
import pytest

import jinfer
from jinfer.executor.speculative.costs import StepCostModel
from jinfer.executor.speculative.hidden_state import HiddenStateDrafter
from jinfer.hub.convert import convert
from tests import blocks, tiny, tiny_drafters
from tests.edit import edited
from tests.fuse import fused
from tests.models.drafting import DraftHarness
from tests.planner.splits import distances, logits_of, over

pytestmark = pytest.mark.slow

TOKENS = np.random.default_rng(0).integers(256, size=200).tolist()
GREEDY = {"temperature": 0, "ignore_eos": True, "logprobs": 0}
F32 = ("f32", "f32")
HALVES = ("f16", "q8_0")
NIBBLES = ("q4_0", "bf16")
# The last bit of a sum can move a rounded key, value or input by a whole step. This is a share of a row's length.
ROUNDING = 0.03

# All of these divide by 2, 3 and 4, apart from the KV heads and one vocabulary.
_HEADS = {"num_attention_heads": 12, "head_dim": 32, "intermediate_size": 96}
_HYBRID = {"num_hidden_layers": 2, "full_attention_interval": 2, "mtp_num_hidden_layers": 1}
_DELTA = {"linear_num_key_heads": 12, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
SHAPES = {
    "llama-bias": _HEADS | {"num_key_value_heads": 4, "vocab_size": 290},
    "qwen2": _HEADS | {"num_key_value_heads": 2},
    "qwen3": _HEADS | {"num_key_value_heads": 1},
    "qwen35": _HEADS | _HYBRID | _DELTA | {"num_key_value_heads": 4, "linear_num_value_heads": 36, "head_dim": 64},
    "qwen35moe": _HEADS | _HYBRID | _DELTA | {"linear_num_value_heads": 24, "moe_intermediate_size": 48},
    "qwen3moe": _HEADS | {"num_key_value_heads": 2, "moe_intermediate_size": 48},
}
# A Latin square: each architecture meets each count and each KV type, and each count each KV type.
CASES = [
    (name, 2 + (row + column) % 3, types)
    for row, name in enumerate(SHAPES)
    for column, types in enumerate([F32, HALVES, NIBBLES])
]


@pytest.fixture(autouse=True)
def cheap_rows(monkeypatch):
    monkeypatch.setattr(StepCostModel, "observe", lambda *_: None)


@pytest.fixture(scope="module")
def file_of(tmp_path_factory):
    @functools.cache
    def make(name):
        out = tmp_path_factory.mktemp(name) / "model.gguf"
        if "35" in name:  # so that its MTP block is right part of the time
            return tiny_drafters.write_model(out, "f32", name, 0.5, SHAPES[name])
        convert(tiny.write_checkpoint(out.parent, name, **SHAPES[name]), out, "f32")
        return out

    return make


def split(path, count, types=F32, **options):
    sizes = {"ctx_size": 128, "ubatch_size": 32, "parallel": 1, "threads": 1, "cache_ram": 64, "warmup": False}
    return jinfer.LLM(path, cache_type_k=types[0], cache_type_v=types[1], **sizes | over(count) | options)


def assert_like_one_device(llm, path, types=F32):
    """A turn, another prompt that swaps it out to the host, and the next turn."""
    first = llm.generate(TOKENS[:60], max_tokens=12, **GREEDY)
    llm.generate(TOKENS[80:200], max_tokens=1)
    assert llm._engine._core.scheduler.cache.pages.swap.used > 0
    prompt = [*TOKENS[:60], *first.token_ids, 7, 7]
    second = llm.generate(prompt, max_tokens=12, **GREEDY)
    assert second.timings.cache_n >= 64
    if llm.plan.drafters:
        assert first.timings.draft_n_accepted > 0 < second.timings.draft_n_accepted

    tokens = prompt + second.token_ids
    found = np.asarray(llm.logits(tokens))
    wanted = logits_of(path, tokens, types)
    rows = np.r_[59:71, 73:85]
    sampled = [each.logprob for reply in (first, second) for each in reply.logprobs]
    logprobs = (wanted - np.logaddexp.reduce(wanted, axis=1, keepdims=True))[rows, np.array(tokens)[rows + 1]]
    np.testing.assert_allclose(sampled, logprobs, rtol=0, atol=1e-4 if types == F32 else ROUNDING)
    if types == F32:
        np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-4)
    assert distances(found, wanted).max() < ROUNDING


def assert_only_activations_travel(llm):
    (mesh,) = llm._engine.meshes.values()
    config = llm.plan.config
    shards_vocabulary = config.vocab_size % len(mesh.devices) == 0
    seen = set()
    for (function, _, _), program in mesh.programs.items():
        pattern = r"= (\S+?)(?:\{[\d,]*\})? (all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)\b"
        found = re.findall(pattern, program.run.as_text())
        name = getattr(function, "__name__", "")
        if name == "stage":
            hidden = f"f32[{program.results[0].shape[0]},{config.width}]"
            assert found == [(hidden, "all-reduce")] * (2 * config.layers + shards_vocabulary)
        elif name == "logits":
            assert [kind for _, kind in found] == ["all-gather"] * shards_vocabulary
        elif name not in ("_extend", "_draft_step"):  # the sampler, the token buffer, and the cache's copies
            assert not found
        assert all(shape.startswith("f32[") for shape, _ in found)  # weights are bytes
        assert sum(kind == "all-gather" for _, kind in found) <= (name in ("logits", "_draft_step"))
        seen.add(name)
    assert {"stage", "logits"} <= seen


def addresses(llm):
    runner = llm._engine._core.executor.runner
    arrays = [array for storage in (*runner.kv_caches, *runner.states) for array in storage.arrays]
    return [shard.data.unsafe_buffer_pointer() for array in arrays for shard in array.addressable_shards]


@pytest.mark.parametrize(("name", "count", "types"), CASES, ids=str)
def test_each_architecture_and_kv_type(file_of, tmp_path, name, count, types):
    """Hybrids have fused tensors on three devices. MTP on two devices has a test of its own."""
    path = fused(file_of(name), tmp_path / "fused.gguf") if "35" in name and count == 3 else file_of(name)
    drafts = (name, count) in [("qwen35moe", 3), ("qwen35", 4)]
    shares = "3,1" if (name, count) == ("qwen3", 2) else ",".join("1" * count)
    options = {"spec_draft_n_max": 2} if drafts else {"spec_type": "none"}
    with split(path, count, types, tensor_split=shares, **options) as llm:
        assert ([len(group) for group in llm.plan.groups], len(llm.plan.drafters)) == ([count], drafts)
        assert any("-sm layer" in warning for warning in llm.plan.warnings) == (shares == "3,1")
        assert_only_activations_travel(llm)
        before = addresses(llm)
        assert_like_one_device(llm, file_of(name), types)
        assert addresses(llm) == before  # The KV cache and the states change in place


def test_the_reference(file_of, monkeypatch):
    wanted = logits_of(file_of("qwen35moe"), TOKENS[:20])
    monkeypatch.setenv("JINFER_KERNELS", "reference")
    np.testing.assert_allclose(logits_of(file_of("qwen35moe"), TOKENS[:20], **over(2)), wanted, rtol=0, atol=1e-4)


def test_mixed_types(tmp_path):
    """Every cut has room for one block of 256. All experts are used, so that rounding sends no token elsewhere."""
    sizes = {"num_hidden_layers": 2, "full_attention_interval": 2, "num_attention_heads": 8, "linear_num_key_heads": 8}
    sizes |= {"linear_num_value_heads": 16, "linear_key_head_dim": 64, "linear_value_head_dim": 64, "num_experts": 2}
    sizes |= {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
    convert(tiny.write_checkpoint(tmp_path, "qwen35moe-wide", **sizes), tmp_path / "f32.gguf", "f32")
    types = itertools.cycle(sorted(blocks.F16_SCALES.keys() - {"Q1_0", "Q2_0"}))
    tensors = {}
    rng = np.random.default_rng(0)
    for tensor in gguf.GGUFReader(tmp_path / "f32.gguf").tensors:
        if tensor.data.ndim > 1 and tensor.data.shape[-1] >= 256:
            *leading, columns = tensor.data.shape
            kind = gguf.GGMLQuantizationType[next(types)]
            data = blocks.random_blocks(kind.name, np.prod(leading), columns)
            positions, peak = blocks.F16_SCALES[kind.name]
            each = data.reshape(-1, gguf.GGML_QUANT_SIZES[kind][1])
            for position in positions:
                blocks.set_scales(each, position, rng.uniform(-4, 4, len(each)) / peak / np.sqrt(columns))
            tensors[tensor.name] = data.reshape(*leading, -1), kind
    assert len({kind for _, kind in tensors.values()}) > 20
    path = edited(tmp_path / "f32.gguf", tmp_path / "mixed.gguf", tensors=tensors)
    assert distances(logits_of(path, TOKENS[:20], **over(2)), logits_of(path, TOKENS[:20])).max() < ROUNDING


@pytest.fixture(scope="module")
def undrafted(drafter_file):
    with split(drafter_file("hybrid"), 2) as llm:
        return llm.generate(TOKENS[:20], max_tokens=60, temperature=0.7, seed=3, logprobs=2)


def with_first_draft(llm, monkeypatch, path, draft):
    """A reply, whose first draft has the logits that the drafter gives on one device."""
    seen = []
    logits = HiddenStateDrafter.logits
    monkeypatch.setattr(HiddenStateDrafter, "logits", lambda *given: seen.append(logits(*given)) or seen[-1])
    reply = llm.generate(TOKENS[:20], max_tokens=60, temperature=0.7, seed=3, logprobs=2)
    alone = DraftHarness(path, draft)
    alone.extend([TOKENS], [alone.taps(TOKENS[:20])], [(0, 0, 20, 0)])
    (wanted,) = alone.draft([(0, [reply.token_ids[0], 0, 0], 20)])
    np.testing.assert_allclose(seen[0][0], wanted[0], rtol=0, atol=1e-4)
    assert 0 < reply.timings.draft_n_accepted < reply.timings.draft_n
    return reply


@pytest.mark.parametrize(("target", "drafter"), [("hybrid-mtp", None), ("hybrid", "dflash2")])
def test_drafts_change_nothing(drafter_file, undrafted, monkeypatch, target, drafter):
    path = drafter_file(target)
    draft = drafter and drafter_file(drafter)
    with split(path, 2, model_draft=draft, spec_draft_n_max=3) as llm:
        reply = with_first_draft(llm, monkeypatch, path, draft)
        assert_like_one_device(llm, path)
    assert (reply.token_ids, reply.logprobs) == (undrafted.token_ids, undrafted.logprobs)


def test_a_drafter_that_does_not_divide_is_replicated(file_of, drafter_file, monkeypatch):
    path = file_of("qwen35")
    draft = drafter_file("dflash2")
    with split(path, 3, model_draft=draft, spec_draft_n_max=3) as llm:
        with_first_draft(llm, monkeypatch, path, draft)
