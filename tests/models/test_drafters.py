"""Each drafter's own logits, against transformers' `MtpModel` and the `dflash` package."""

import functools
from pathlib import Path

import jax
import numpy as np
import pytest

from jinfer.backends.base import ReferenceBackend
from jinfer.hub.convert import convert
from jinfer.models.draft.head import EXCLUDED
from jinfer.models.layers.base import CacheSize
from jinfer.ops.batch import ImageEmbeddings
from jinfer.weights.mapping import MappedFiles
from tests import tiny, tiny_dflash
from tests.edit import decoded, edited
from tests.models.drafting import DraftHarness, load
from tests.tiny_drafters import write_dflash, write_sidecar

EXPECTED = np.load(Path(__file__).parents[1] / "expected/tiny_drafts.npz")
TEXTS = EXPECTED["texts"]
DRAFTS = EXPECTED["drafts"].tolist()
# The steps before each round, as spans of (text, first position, rows kept, rows dropped).
STEPS = [
    [
        [(0, 0, 40, 0), (1, 0, 1, 0)],
        [(1, 1, 0, 2), (0, 40, 1, 3)],
        [(1, 1, 20, 3), (0, 41, 19, 0)],
        [(0, 60, 2, 4), (1, 21, 8, 0)],
    ],
    [[(1, 29, 1, 6), (0, 62, 3, 2)], [(0, 65, 0, 0)]],
]


def logits_of(name, drafting):
    """Gives the logits of all the drafts that the reference made."""
    found = []
    taps = [drafting.taps(text) for text in TEXTS]
    tokens = iter(EXPECTED[f"{name} tokens"])
    drafts = [(i, [TEXTS[i, at], *[next(tokens) for _ in range(length)][:-1]], at) for i, at, length in DRAFTS]
    for steps, pair in zip(STEPS, (drafts[:2], drafts[2:]), strict=True):
        for spans in steps:
            drafting.extend(TEXTS, taps, spans)
        found += drafting.draft(pair)
    return np.concatenate(found)


def assert_matches(name, *files, backend=None):
    logits = logits_of(name, DraftHarness(*files, backend=backend))
    assert np.isfinite(logits).all()
    logits = np.where(logits == np.float32(EXCLUDED), -np.inf, logits)
    logits = jax.nn.log_softmax(logits) if name.startswith("dflash2") else logits
    np.testing.assert_allclose(logits, EXPECTED[name], rtol=0, atol=1e-4)


@pytest.fixture(scope="module")
def random_file(tiny_file, tmp_path_factory):
    """Gives the files of a drafter in EXPECTED: its target, and itself unless it is embedded."""

    @functools.cache
    def make(name):
        out = tmp_path_factory.mktemp(name) / "model.gguf"
        config = tiny_dflash.DRAFTERS.get(name)
        if config:
            return tiny_file("qwen35"), write_dflash(tiny_file("qwen35"), out, config, tiny_dflash.weights_of(config))
        convert(tiny.write_checkpoint(out.parent, name.removesuffix("-mtp"), mtp_num_hidden_layers=1), out, "f32")
        return (out,)

    return make


@pytest.mark.parametrize("name", ["qwen35-mtp", "qwen35moe-mtp", "qwen4exp-mtp", *tiny_dflash.DRAFTERS])
@pytest.mark.slow
def test_a_drafter_gives_the_logits_of_its_reference(random_file, name):
    assert_matches(name, *random_file(name))


@pytest.mark.parametrize("name", ["qwen35-mtp", "dflash2-windowed"])
@pytest.mark.slow
def test_so_does_it_without_kernels(random_file, name):
    assert_matches(name, *random_file(name), backend=ReferenceBackend())


@pytest.mark.parametrize(("name", "borrows"), [("qwen35", False), ("qwen35moe", True)])
@pytest.mark.slow
def test_a_sidecar_drafts_as_the_embedded_block(random_file, tiny_file, tmp_path, name, borrows):
    sidecar = write_sidecar(*random_file(f"{name}-mtp"), tmp_path / "sidecar.gguf", borrows)
    assert_matches(f"{name}-mtp", tiny_file(name), sidecar)


@pytest.mark.slow
def test_mtp_takes_an_images_rows_for_its_embeddings(random_file):
    """Here they are the embeddings of the true tokens, which the batch lacks."""
    (path,) = random_file("qwen4exp-mtp")
    tokens = TEXTS[0, :48]
    size = 48
    drafting = DraftHarness(path)
    mask = np.arange(size) % 3 > 0
    images = ImageEmbeddings(decoded(path)["token_embd.weight"][tokens], mask)
    taps = list(drafting.taps(tokens))
    true, masked = (drafting.batch([(0, each, 0)], size) for each in (tokens, np.where(mask, 7, tokens)))
    extend = functools.partial(jax.jit(type(drafting.head).extend), drafting.head, drafting.cache, taps)
    found, wanted, without = (
        extend(batch, images.replace(mask=mask & used)).kv[0].values.data
        for batch, used in [(masked, True), (true, False), (masked, False)]
    )
    assert (found == wanted).all() and not (without == wanted).all()


def test_mtp_prefers_the_blocks_own_ends_then_a_sidecars_then_the_targets(random_file, tmp_path):
    (whole,) = random_file("qwen35-mtp")
    stored = decoded(whole)
    usual = ["token_embd.weight", "output_norm.weight", "output.weight"]
    own = [f"blk.5.nextn.{name}.weight" for name in ("embed_tokens", "shared_head_norm", "shared_head_head")]

    def multiples(names, factor):
        return {name: factor and factor * stored[like] for name, like in zip(names, usual, strict=True)}

    sidecar = write_sidecar(whole, tmp_path / "sidecar.gguf")
    for in_block, in_sidecar, factor in [(3, 2, 3), (None, 2, 2), (None, None, 1)]:
        tensors = multiples(own, in_block) | multiples(usual, in_sidecar)
        (mtp,) = load(whole, edited(sidecar, tmp_path / f"{factor}.gguf", tensors=tensors))[0].drafters
        ends = mtp.embedding.blocks(), mtp.head.norm.weight, mtp.head.output.weight.blocks()
        for values, name in zip(ends, usual, strict=True):
            np.testing.assert_array_equal(np.asarray(values).view("f4"), factor * stored[name])
        np.testing.assert_array_equal(mtp.target_norm.weight, stored["output_norm.weight"])


@pytest.mark.parametrize("draft", [None, "hybrid-borrower", "dflash2"])
def test_a_drafter_shares_what_it_borrows(drafter_file, draft):
    model, _ = load(drafter_file("hybrid-mtp"), draft and drafter_file(draft))
    assert model.drafters[0].embedding.data is model.params.embedding.data
    assert model.drafters[0].head.output.weight.data is model.params.head.output.weight.data


@pytest.mark.parametrize(
    ("draft", "types"),
    [(None, ()), (None, None), ("hybrid-sidecar", None), ("moe-mtp", None), ("dflash2", ("draft-mtp", "draft-dflash"))],
)
def test_exactly_the_listed_tensors_are_read(drafter_file, monkeypatch, draft, types):
    read = []
    view = MappedFiles.view
    monkeypatch.setattr(MappedFiles, "view", lambda files, *where: read.append(where[0]) or view(files, *where))
    model, drafts = load(drafter_file("hybrid-mtp"), draft and drafter_file(draft), types)
    layers = [tensor for name, tensor in model.header.tensors.items() if not name.startswith("blk.5.")]
    assert len(layers) < len(model.header.tensors)
    assert sorted(read, key=repr) == sorted(
        [*layers, *(spec.tensor for file in drafts for spec in file.tensors)], key=repr
    )


def test_a_draft_model_is_the_plain_model(drafter_file):
    model, (file,) = load(drafter_file("moe"), drafter_file("small-hybrid"))
    alone, _ = load(drafter_file("small-hybrid"))
    jax.tree.map(np.testing.assert_array_equal, model.drafters[0], alone.params)
    cache = file.spec.cache_shapes(CacheSize(4, 2, ("f16", "f16")))
    assert (list(cache.states), list(cache.kv), file.taps) == ([0], [1], ())
