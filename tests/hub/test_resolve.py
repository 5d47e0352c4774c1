import pytest

from jinfer.errors import RequestError
from jinfer.hub.resolve import resolve, source_folder
from jinfer.options.model import ModelOptions
from jinfer.weights.header import read_header
from tests.hub.fake_hub import REPO
from tests.hub.support import edit_json, refusal, shard, start_python

pytestmark = pytest.mark.usefixtures("hub")


def matrix_type(path):
    return read_header(path).tensors["token_embd.weight"].format.name


@pytest.mark.parametrize(
    ("names", "model"),
    [
        (["m.gguf", "mmproj-F16.gguf", "._m.gguf", "model.safetensors"], "m.gguf"),
        (["m-00002-of-00002.gguf", "m-00001-of-00002.gguf"], "m-00001-of-00002.gguf"),
    ],
)
def test_a_folder_with_one_model(tmp_path, names, model):
    for name in names:
        (tmp_path / name).touch()
    assert resolve(tmp_path) == resolve(str(tmp_path / model)) == tmp_path / model


def test_a_folder_with_none_or_several(tmp_path):
    assert "neither a GGUF model nor safetensors" in refusal(resolve, tmp_path)
    for name in ("a.gguf", "b.gguf"):
        (tmp_path / name).touch()
    assert "name one of a.gguf, b.gguf" in refusal(resolve, tmp_path)


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({}, "name one model"),
        ({"model": "m.gguf", "hf_repo": REPO}, "name one model"),
        ({"model": "models/m.gguf"}, "no such file"),
        ({"model": "./models/m"}, "no such file"),
        ({"model": "m" * 5000}, "m" * 5000),
        ({"hf_repo": "../m"}, "OWNER/NAME"),
    ],
    ids=range(6),
)
def test_bad_names_never_reach_the_hub(hub, keywords, cause):
    assert cause in refusal(resolve, **keywords)
    assert hub.requests == []


def test_a_local_path_comes_before_the_hub(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / REPO).mkdir(parents=True)
    (tmp_path / REPO / "m.gguf").touch()
    assert resolve(REPO).resolve() == tmp_path / REPO / "m.gguf"
    assert hub.requests == []


def test_a_folder_is_converted_again_only_when_it_changes(llama, cache, capfd):
    assert resolve(llama) == resolve(llama)
    assert capfd.readouterr().err.count("Converting") == 1
    edit_json(llama / "config.json", max_position_embeddings=77)
    path = resolve(llama)
    assert read_header(path).metadata["llama.context_length"] == 77
    assert list(cache.rglob("*.gguf")) == [path]


def test_a_safetensors_repository_is_converted(hub, llama):
    hub.publish(shard(llama))
    hub.files |= {"consolidated.safetensors": b"a second copy", "pytorch_model.bin": b"a third"}
    assert matrix_type(resolve(REPO)) == "Q8_0"
    assert matrix_type(resolve(f"{REPO}:F16", offline=True)) == "F16"
    assert sorted(name for name, _ in hub.transfers) == sorted(path.name for path in llama.iterdir())
    assert "no Q4_K_M, only BF16, F16, F32, Q4_0, Q8_0" in refusal(resolve, f"{REPO}:Q4_K_M")


@pytest.mark.parametrize("is_local", [False, True])
def test_a_conversion_of_version_1_stays_in_use(hub, llama, is_local):
    hub.publish(llama)
    name = llama if is_local else REPO
    new = resolve(name)
    old = new.rename(new.with_name(new.name.replace("-v2.gguf", "-v1.gguf")))
    old.write_bytes(b"as it was")
    assert resolve(name, offline=True) == old != new and old.read_bytes() == b"as it was"
    old.unlink()
    assert resolve(name, offline=True) == new


def test_an_unsupported_repository_is_refused_before_its_weights_come(hub, llama):
    edit_json(llama / "config.json", model_type="mamba")
    hub.publish(llama)
    assert "'mamba'" in refusal(resolve, REPO)
    assert ("model.safetensors", 0) not in hub.transfers
    hub.files["m.gguf"] = b"added later"
    assert resolve(REPO).read_bytes() == b"added later"


@pytest.mark.parametrize("kind", ["gguf", "safetensors"])
def test_a_cached_model_needs_no_network_and_no_heavy_imports(hub, llama, kind):
    hub.publish(llama)
    if kind == "gguf":
        hub.files["m.gguf"] = b"GGUF"
    path = resolve(REPO)
    hub.requests.clear()
    heavy = "{'huggingface_hub', 'gguf', 'rich', 'filelock', 'jax'}"
    code = f"print(resolve({REPO.lower()!r}), resolve({REPO!r}, offline=True), {heavy} & set(sys.modules))"
    assert start_python(code).communicate() == (f"{path} {path} set()\n", "")
    assert hub.requests == []


def test_a_named_file_takes_the_place_of_the_quantization(hub):
    parts = [f"big files/m-Q8_0-0000{i}-of-00002.gguf" for i in (1, 2)]
    hub.files |= {name: name.encode() for name in ["m-Q4_0.gguf", "x/m-Q4_0.gguf", *parts]}
    for name in ("x/m-Q4_0.gguf", "m-Q4_0.gguf", parts[0]):
        options = ModelOptions(hf_repo=f"{REPO}:Q4_0", hf_file=name)
        assert resolve(hf_repo=options.hub_name).read_text() == name
    assert parts[1] in dict(hub.transfers)
    assert "it has no ../m-Q4_0.gguf" in refusal(resolve, f"{REPO}:../m-Q4_0.gguf")
    with pytest.raises(RequestError, match="needs hf_repo"):
        _ = ModelOptions(model="a.gguf", hf_file="b.gguf").hub_name


def test_quants_of_different_commits_stay_cached(hub):
    hub.files = {"m-Q8_0.gguf": b"8", "m-Q2_K.gguf": b"2"}
    resolve(f"{REPO}:Q8_0")
    assert "no Q4_0, only Q2_K, Q8_0" in refusal(resolve, f"{REPO}:Q4_0")
    hub.files["m-Q4_0.gguf"] = b"4"
    assert resolve(f"{REPO}:Q4_0").read_bytes() == b"4"
    assert resolve(f"{REPO}:Q8_0", offline=True).read_bytes() == b"8"


@pytest.mark.parametrize("damage", ["listing.json", "m.gguf"])
def test_a_damaged_cache_mends(hub, cache, damage):
    hub.files["m.gguf"] = b"GGUF"
    resolve(REPO)
    [path] = cache.rglob(damage)
    path.write_text("[") if damage == "listing.json" else path.unlink()
    assert resolve(REPO).read_bytes() == b"GGUF"


def test_offline_with_nothing_cached(hub, monkeypatch):
    assert refusal(resolve, REPO, offline=True) == f"{REPO} is not cached, and offline mode is on"
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert "HF_HUB_OFFLINE" in refusal(source_folder, REPO)
    assert hub.requests == []


def test_source_folder(hub, llama):
    assert source_folder(str(llama)) == llama
    assert "not a folder" in refusal(source_folder, str(llama / "config.json"))
    assert "--type" in refusal(source_folder, f"{REPO}:q8_0")
    assert "no safetensors" in refusal(source_folder, REPO)
    hub.publish(llama)
    folder = source_folder(REPO)
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == hub.files
    assert source_folder(REPO, offline=True) == folder
