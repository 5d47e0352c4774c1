"""The projector that comes with a model: converted from its checkpoint, or fetched from beside it."""

import shutil

import pytest

from jinfer.cli import convert as command
from jinfer.errors import RequestError
from jinfer.hub.convert import convert, convert_projector
from jinfer.hub.names import choose, choose_projector, variants
from jinfer.hub.resolve import resolve, resolve_projector
from jinfer.weights.header import read_header
from tests import tiny_vision
from tests.hub.fake_hub import REPO
from tests.hub.support import edit_json, edit_tensors, refusal, without
from tests.tiny_vision import IDEFICS, QWEN

pytestmark = pytest.mark.usefixtures("hub")


@pytest.fixture
def qwen(tmp_path):
    return tiny_vision.write_checkpoint(tmp_path / "qwen", QWEN, "qwen35")


@pytest.fixture
def idefics(tmp_path):
    return tiny_vision.write_checkpoint(tmp_path / "idefics", IDEFICS, "llama")


def types_in(path):
    return {name: tensor.format.name for name, tensor in read_header(path).tensors.items()}


def test_the_command_writes_both_files(qwen, out, vision_files):
    command.run([str(qwen), str(out), "--no-mmproj"])
    assert list(out.parent.iterdir()) == [out]
    command.run([str(qwen), str(out), "--type", "q4_0", "--overwrite"])
    projector = out.with_name("mmproj-model.gguf")
    assert projector.read_bytes() == vision_files(QWEN, type="q8_0")[1].read_bytes()
    wanted = {"v.blk.0.ffn_up.weight": "Q8_0", "v.blk.0.ffn_down.weight": "F16", "v.position_embd.weight": "F32"}
    assert wanted.items() < types_in(projector).items()


def test_an_idefics_checkpoint_gives_a_llama_with_the_processors_template(idefics, out, vision_files):
    convert(idefics, out, "f32")
    assert out.read_bytes() == vision_files(IDEFICS)[0].read_bytes()
    for name in "processor_config.json", "chat_template.json":
        edit_json(idefics / name, chat_template=name)
        convert(idefics, out, "f32")
        assert read_header(out).get("tokenizer.chat_template", str) == name


def test_the_processors_settings_reach_the_file(idefics, out):
    def written():
        convert_projector(idefics, out, "f16")
        metadata = read_header(out).metadata
        return metadata["clip.vision.preproc_image_size"], metadata["clip.vision.image_std"].tolist()

    assert written() == (128, pytest.approx(tiny_vision.DEVIATION))
    (idefics / "preprocessor_config.json").unlink()
    assert written() == (256, [0.5] * 3)
    edit_json(idefics / "processor_config.json", image_processor={"do_image_splitting": False, "image_std": [1, 1, 2]})
    assert written() == (64, [1, 1, 2])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"hidden_act": "quick_gelu"}, "quick_gelu"),
        ({"deepstack_visual_indexes": [1]}, "deepstack"),
        ({"num_position_embeddings": 35}, "not a square"),
        ({"depth": 3}, "is missing"),
        ({"depth": 1}, "has no place"),
        ({"spatial_merge_size": 4}, "implies the shape"),
    ],
)
def test_a_vision_encoder_that_cannot_be_converted(qwen, out, changes, cause, caplog):
    edit_json(qwen / "config.json", vision_config=tiny_vision.TOWERS[QWEN] | {"out_hidden_size": 64} | changes)
    assert cause in refusal(convert_projector, qwen, out, "f16")
    assert list(out.parent.iterdir()) == []
    if "hidden_act" in changes:
        assert resolve_projector(qwen) is None and cause in caplog.text and resolve(qwen).exists()


@pytest.mark.parametrize("taken", ["model.gguf", "mmproj-model.gguf"])
def test_the_command_replaces_a_file_only_if_asked_to(qwen, out, taken):
    out.with_name(taken).write_text("mine")
    with pytest.raises(RequestError, match=f"/{taken} exists; .* --overwrite"):
        command.run([str(qwen), str(out)])
    assert [path.read_text() for path in out.parent.iterdir()] == ["mine"]
    command.run([str(qwen), str(out), "--overwrite"])
    assert [path.read_bytes()[:4] for path in out.parent.iterdir()] == [b"GGUF", b"GGUF"]


def test_a_folder_is_converted_once_and_anew_when_it_changes(qwen, llama, caplog):
    projector = resolve_projector(qwen)
    made = projector.stat().st_mtime_ns
    assert resolve_projector(qwen).stat().st_mtime_ns == made and resolve(qwen).exists()
    edit_json(qwen / "preprocessor_config.json", image_mean=[0, 0, 0])
    assert not read_header(resolve_projector(qwen)).metadata["clip.vision.image_mean"].any() and not projector.exists()

    edit_tensors(qwen, lambda tensors: {name: x for name, x in tensors.items() if "visual" not in name})
    assert [resolve_projector(model) for model in (qwen, llama, resolve(llama))] == [None] * 3 and not caplog.text


def test_a_checkpoint_on_the_hub(hub, idefics):
    hub.publish(idefics)
    projector = resolve_projector(hf_repo=f"{REPO}:BF16")
    assert types_in(projector)["mm.model.fc.weight"] == "BF16"
    assert read_header(projector).metadata["clip.vision.preproc_image_size"] == 128
    hub.requests.clear()
    assert resolve_projector(f"{REPO}:bf16") == projector and hub.requests == []


def test_a_conversion_from_before_there_were_projectors_gets_one_offline(hub, qwen):
    hub.publish(qwen)
    model = resolve(hf_repo=REPO)
    made = model.stat().st_mtime_ns
    files = model.parents[1] / "files"
    (files / "preprocessor_config.json").unlink()
    assert resolve_projector(hf_repo=REPO, offline=True).exists() and model.stat().st_mtime_ns == made
    assert resolve(hf_repo=f"{REPO}:f16", offline=True).exists()
    shutil.rmtree(files)
    assert resolve_projector(hf_repo=f"{REPO}:f16", offline=True) is None


def test_a_repositorys_projector_is_fetched_only_when_asked_for(hub, caplog):
    hub.files = {"m-Q4_K_M.gguf": b"model", "mmproj-F32.gguf": b"large", "mmproj-F16.gguf": b"projector"}
    model = resolve(hf_repo=REPO)
    assert [name for name, _ in hub.transfers] == ["m-Q4_K_M.gguf"]
    assert resolve_projector(hf_repo=REPO, offline=True) is None and "mmproj-F16.gguf is not cached" in caplog.text
    hub.answer = 503, b""
    assert resolve_projector(hf_repo=REPO) is None and "503" in caplog.text
    hub.answer = None
    projector = resolve_projector(hf_repo=REPO)
    assert projector.read_bytes() == b"projector" and projector.parent == model.parent
    hub.files = without(hub.files, "mmproj-F16.gguf")
    assert resolve_projector(hf_repo=REPO, offline=True) == projector


@pytest.mark.parametrize(
    ("names", "projector"),
    [
        ("m-Q8_0.gguf mmproj-m-f16.gguf mmproj-m-Q8_0.gguf", "mmproj-m-Q8_0.gguf"),
        ("m-Q4_K_M.gguf mmproj-BF16.gguf mmproj-F16.gguf mmproj-F32.gguf", "mmproj-F16.gguf"),
        ("a/m-Q4_0.gguf b/mmproj-F16.gguf mmproj-F32.gguf", "mmproj-F32.gguf"),
        ("a/m-Q4_0.gguf a/m.mmproj.gguf mmproj-F16.gguf", "a/m.mmproj.gguf"),
        ("m-Q4_0.gguf mmproj.md", None),
    ],
)
def test_the_choice_among_projectors(names, projector):
    assert choose_projector(names.split(), choose(variants(names.split()), None)) == projector
