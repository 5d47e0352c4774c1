"""Drafters that lie beside a repository's model are found as llama-server finds them."""

import pytest

from jinfer.hub.names import choose, choose_sidecar, variants
from jinfer.loading import plan_for
from jinfer.options.drafts import DraftOptions
from jinfer.options.engine import EngineOptions
from jinfer.options.model import ModelOptions
from tests.hub.fake_hub import REPO

NAMES = [
    "m-Q4_K_M.gguf",
    "m-Q8_0.gguf",
    "mtp-m-Q4_0.gguf",
    "mtp-m-Q8_0.gguf",
    "dflash-m-Q4_0.gguf",
    "x/mtp-Q4_K_M.gguf",
]


@pytest.mark.parametrize(
    ("kinds", "quant", "name"),
    [
        (["mtp"], None, "mtp-m-Q4_0.gguf"),
        (["mtp"], "q8_0", "mtp-m-Q8_0.gguf"),
        (["mtp"], "BF16", "mtp-m-Q8_0.gguf"),
        (["mtp", "dflash"], "Q4_0", "mtp-m-Q4_0.gguf"),
        (["dflash"], "Q8_0", "dflash-m-Q4_0.gguf"),
        (["mtp"], "m-Q8_0.gguf", None),
        ([], None, None),
    ],
)
def test_the_sidecar_nearest_to_the_quantization(kinds, quant, name):
    sidecar = choose_sidecar(variants(NAMES), kinds, quant)
    assert (sidecar and sidecar.parts[0]) == name


def test_a_drafter_is_never_the_model():
    assert choose(variants(NAMES), "Q4_0") is None
    assert choose(variants([*NAMES, "a-Model-MTP-Q4_0.gguf"]), "Q4_0").parts == ("a-Model-MTP-Q4_0.gguf",)


@pytest.mark.parametrize(
    ("model", "options", "fetched"),
    [
        ("hybrid", {}, []),
        ("hybrid", {"spec_type": "draft-mtp"}, ["mtp-m-Q4_0.gguf"]),
        ("hybrid-mtp", {"spec_type": "draft-mtp"}, []),
        ("hybrid", {"spec_type": "draft-dflash"}, ["dflash-m-Q4_0.gguf"]),
        ("hybrid", {"spec_draft_hf": REPO}, ["mtp-m-Q4_0.gguf"]),
        ("hybrid", {"spec_draft_hf": f"{REPO}:Q4_0", "spec_type": "draft-dflash"}, ["dflash-m-Q4_0.gguf"]),
        ("hybrid", {"spec_draft_hf": REPO, "spec_type": "draft-simple"}, []),
    ],
)
def test_the_flags_fetch_the_drafter_that_they_need(hub, drafter_file, model, options, fetched):
    files = {"m-Q4_K_M.gguf": model, "mtp-m-Q4_0.gguf": "hybrid-borrower", "dflash-m-Q4_0.gguf": "dflash"}
    hub.files = {name: drafter_file(tiny).read_bytes() for name, tiny in files.items()}
    for offline in (False, True):
        drafts = DraftOptions().take(dict(options))
        plan = plan_for(ModelOptions(hf_repo=REPO, offline=offline), EngineOptions(), drafts)
        expected = (fetched or ["m-Q4_K_M.gguf"]) if options else []
        assert [file.header.path.name for file in plan.drafters] == expected
    assert [name for name, _ in hub.transfers] == ["m-Q4_K_M.gguf", *fetched]
