import dataclasses
import re

import numpy as np
import pytest

import jinfer
from jinfer.models.draft.drafters import choose_drafters
from jinfer.weights.header import read_header
from tests.edit import edited
from tests.models.drafting import load

TOKENS = "tokenizer.ggml.tokens"


@pytest.fixture(scope="module")
def header(drafter_file):
    """A header with changes. Keys are given without their architecture, and a tensor that is None is removed."""

    def make(name, keys=(), tensors=()):
        found = read_header(drafter_file(name))
        prefix = found.metadata["general.architecture"]
        keys = {key if key.startswith("tokenizer") else f"{prefix}.{key}": value for key, value in dict(keys).items()}
        tensors = {name: tensor for name, tensor in (found.tensors | dict(tensors)).items() if tensor}
        return dataclasses.replace(found, metadata=found.metadata | keys, tensors=tensors)

    return make


def refusal(target, draft=None, types=None):
    with pytest.raises(jinfer.JinferError) as error:
        choose_drafters(target, draft, types)
    assert "\n" not in str(error.value)
    return str(error.value).replace(f"{target.path.parent}/", "").replace("-f32.gguf", "")


@pytest.mark.parametrize(
    ("target", "draft", "types", "chosen"),
    [
        ("hybrid", None, None, []),
        ("hybrid-mtp", None, None, ["mtp hybrid-mtp"]),
        ("hybrid-mtp", None, "ngram-mod", []),
        ("hybrid-mtp", "hybrid-sidecar", "draft-mtp", ["mtp hybrid-sidecar"]),
        ("hybrid-mtp", "dflash", None, ["dflash dflash"]),
        ("hybrid-mtp", "dflash2", "draft-dflash2,draft-mtp,draft-dflash", ["mtp hybrid-mtp", "dflash dflash2"]),
        ("hybrid-mtp", "small-dense", "draft-mtp,draft-simple", ["simple small-dense", "mtp hybrid-mtp"]),
        ("dense", "hybrid-mtp", None, ["simple hybrid-mtp"]),
    ],
)
def test_the_choice(header, target, draft, types, chosen):
    files = choose_drafters(header(target), draft and header(draft), types and tuple(types.split(",")))
    assert [f"{file.kind[6:]} {file.header.path.name.removesuffix('-f32.gguf')}" for file in files] == chosen


def test_what_a_drafter_reads_and_how_far_it_drafts(header):
    files = choose_drafters(header("hybrid-mtp"), header("dflash"), ("draft-mtp", "draft-dflash"))
    assert [(file.taps, file.longest) for file in files] == [((5,), None), ((1, 2), 7)]


def test_a_declared_block_that_is_absent_is_no_drafter(header):
    plain = header("hybrid", {"block_count": 6, "nextn_predict_layers": 1})
    assert choose_drafters(plain, None, None) == ()
    assert refusal(plain, None, ("draft-mtp",)).startswith("hybrid: it has no MTP block")


@pytest.mark.parametrize(
    ("target", "draft", "types", "message"),
    [
        ("dense", None, "draft-mtp", "dense: it has no MTP block for draft-mtp"),
        ("dense", "dflash", "draft-dflash,draft-mtp", "dense: it has no MTP block for draft-mtp"),
        ("dense", "dflash", "draft-dflash2", "dflash: a first-generation DFlash drafter"),
        ("dense", None, "draft-simple", "--spec-type draft-simple needs a whole model as -md"),
        ("dense", None, "draft-dflash2", "--spec-type draft-dflash2 needs a DFlash drafter as -md"),
        ("dense", "dflash", "draft-dflash,draft-simple", "needs a whole model as -md, but dflash is a DFlash drafter"),
        ("dense", "small-dense", "ngram-mod", "small-dense: a whole model, which --spec-type ngram-mod does not use"),
        ("hybrid", "hybrid-sidecar", "", "hybrid-sidecar: an MTP sidecar, which --spec-type none does not use"),
        ("dense", "hybrid-sidecar", None, "than dense: architecture qwen35 against qwen3; layers 5 against 2; head"),
    ],
)
def test_a_wrong_choice_is_refused(header, target, draft, types, message):
    types = types if types is None else tuple(filter(None, types.split(",")))
    assert message in refusal(header(target), draft and header(draft), types)


@pytest.mark.parametrize(
    ("draft", "keys", "message"),
    [
        ("hybrid-sidecar", {"embedding_length": 96}, "made for another model than hybrid: width 96 against 64"),
        ("hybrid-sidecar", {TOKENS: ["a"] * 300}, "vocabulary 300 against 288"),
        ("dflash", {"embedding_length": 96, TOKENS: ["a"] * 300}, "width 96 against 64; vocabulary 300 against 288"),
        ("dflash", {"target_layers": np.array([2, 6])}, "tapped layers [2, 6] against 5 layers"),
        ("dflash", {"target_layers": np.array([-1])}, "tapped layers [-1] against 5 layers"),
        ("dflash", {"target_layers": np.array([1.5])}, "target_layers is not a list of layers"),
        ("dflash", {"block_size": 1}, "dflash.block_size is 1, outside 2 to"),
        ("dflash", {"logit_scale": -1.0}, "dflash.logit_scale is -1.0"),
        ("dflash", {"tokenizer.ggml.mask_token_id": None}, "lacks 'tokenizer.ggml.mask_token_id'"),
        ("dflash", {"tokenizer.ggml.mask_token_id": 288}, "the mask token 288 is outside the vocabulary"),
        ("dflash2", {"attention.sliding_window_pattern": np.ones(3, bool)}, "names 3 of 2 layers"),
        ("dflash2", {"conv_group_size": 24}, "cannot be split into convolution groups of 24"),
        ("dflash2", {"selector_top_k": 289}, "selector_top_k is 289, outside 1 to 288"),
    ],
)
def test_a_wrong_drafter_is_refused(header, draft, keys, message):
    found = refusal(header("hybrid"), header(draft, keys))
    assert found.startswith(f"{draft}: ")
    assert message in found


@pytest.mark.parametrize(("name", "message"), [("markov_w1.weight", "a DSpark drafter"), ("d2t", "no head of its own")])
def test_a_variant_of_dflash_is_refused(header, name, message):
    assert message in refusal(header("dense"), header("dflash", tensors={name: header("dflash").tensors["fc.weight"]}))


def test_a_draft_models_vocabulary_may_differ_only_in_padding(header):
    tokens = header("dense").metadata[TOKENS]
    padded = tokens + [f"[PAD{id}]" for id in range(288, 288 + 129)]
    for fine in (padded[:-1], tokens[:-5], [*tokens[:-1], "<|new|>"]):
        assert choose_drafters(header("dense"), header("small-dense", {TOKENS: fine}), None)
    for wrong, message in [
        (padded, "417 tokens against 288"),
        ([*tokens[:65], "B", "A", *tokens[67:]], "token 65 is 'B' against 'A'"),
        (tokens[:272], "token 272 is absent against '<|im_end|>'"),
    ]:
        found = refusal(header("dense"), header("small-dense", {TOKENS: wrong}))
        assert found == f"small-dense: its vocabulary is not that of dense: {message}"


@pytest.mark.parametrize(("name", "what"), [("hybrid-sidecar", "an MTP sidecar"), ("dflash2", "a DFlash drafter")])
def test_a_drafter_is_refused_as_the_model(drafter_file, name, what):
    for start in (jinfer.load, jinfer.LLM):
        with pytest.raises(jinfer.ModelError, match=f"^{re.escape(str(drafter_file(name)))}: {what}, .* as -md"):
            start(drafter_file(name))


_HEAD = {"output.weight": np.zeros((2, 64), "f4")}


@pytest.mark.parametrize(
    ("draft", "tensors", "message"),
    [
        ("hybrid-sidecar", {"blk.5.nextn.hnorm.weight": None}, "'blk.5.nextn.hnorm.weight' is missing"),
        ("hybrid-sidecar", {"blk.5.extra": np.zeros(2, "f4")}, "'blk.5.extra' has no place"),
        ("dflash2", {"blk.1.ffn_conv_base": np.zeros((2, 2, 64), "f4")}, "'blk.1.ffn_conv_base' has the shape"),
        ("dflash", _HEAD | {"d2t": np.array([0, 288])}, "'d2t' names tokens outside the vocabulary"),
        ("dflash", _HEAD | {"d2t": np.zeros(2, "f4")}, "'d2t' has the type F32"),
    ],
)
def test_a_drafters_wrong_tensor_is_named(drafter_file, tmp_path, draft, tensors, message):
    with pytest.raises(jinfer.ModelError, match=f"wrong.gguf: tensor {message}"):
        load(drafter_file("hybrid"), edited(drafter_file(draft), tmp_path / "wrong.gguf", tensors=tensors))
