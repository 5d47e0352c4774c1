"""What llama-server has downloaded is used, and left as it is."""

import hashlib

import pytest

from jinfer.hub.resolve import resolve, resolve_projector, resolve_sidecar
from tests.hub.fake_hub import REPO
from tests.hub.support import refusal

FILES = {"Q8_0/m-Q8_0.gguf": b"model", "mmproj-F16.gguf": b"projector", "mtp-m-Q8_0.gguf": b"drafter"}


@pytest.fixture(params=["HF_HUB_CACHE", "LLAMA_CACHE"])
def theirs(request, hub, tmp_path, monkeypatch):
    """The folder of a commit in llama-server's cache."""
    monkeypatch.setenv(request.param, str(tmp_path / "theirs"))
    hub.files = dict(FILES)
    folder = tmp_path / "theirs" / "models--Owner--Model"
    for part in ("blobs", "refs", f"snapshots/{hub.commit}/Q8_0", "snapshots/other"):
        (folder / part).mkdir(parents=True)
    (folder / "refs" / "main").write_text(hub.commit)
    (folder / "snapshots" / "other" / "m-Q8_0.gguf").write_text("another branch")
    for name, data in FILES.items():
        blob = folder / "blobs" / hashlib.sha256(data).hexdigest()
        blob.write_bytes(data)
        (folder / "snapshots" / hub.commit / name).symlink_to(blob)
    return folder / "snapshots" / hub.commit


def test_offline_its_model_projector_and_drafter_are_used(hub, theirs, cache):
    found = [
        resolve(hf_repo=REPO.lower(), offline=True),
        resolve_projector(hf_repo=REPO, offline=True),
        resolve_sidecar(None, REPO, ["mtp"], offline=True),
    ]
    assert found == [theirs / name for name in FILES]
    assert "is not cached" in refusal(resolve, f"{REPO}:Q4_0", offline=True)
    assert hub.requests == [] and not cache.exists()


def test_it_stands_in_while_the_hub_is_down(hub, theirs):
    hub.answer = 503, b"busy"
    assert resolve(REPO).read_bytes() == b"model"


def test_online_nothing_is_downloaded_twice(hub, theirs):
    assert resolve(REPO).read_bytes() == b"model" and hub.transfers == []
    assert resolve_projector(REPO, offline=True).read_bytes() == b"projector"


def test_a_link_whose_blob_is_gone_does_not_count(theirs):
    (theirs / "mmproj-F16.gguf").resolve().unlink()
    assert resolve_projector(REPO, offline=True) is None
