"""Projectors: their rows and the model's logits against transformers, their memory, and what is refused."""

import queue
import statistics

import gguf
import jax
import numpy as np
import pytest
from PIL import Image

import jinfer
from benchmarks.images import describe_tower
from benchmarks.synthetic import write_hollow
from jinfer.backends.base import ReferenceBackend
from jinfer.backends.registry import choose_backend
from jinfer.engine.request import Logits, Request, TokenEvent
from jinfer.errors import ModelError, RequestError
from jinfer.executor.encoder import VisionEncoder
from jinfer.executor.mesh import DeviceMesh
from jinfer.hub.convert import stored_type
from jinfer.hub.writer import write_header
from jinfer.models.vision import read_projector
from jinfer.options.sampling import Sampling
from jinfer.text.chat import Chat
from jinfer.weights.header import read_header
from tests.drawings import discs
from tests.edit import decoded, edited
from tests.encoding import EXPECTED, distance, encoder_for, rows_of
from tests.tiny_vision import IDEFICS, KINDS, QWEN

slow = pytest.mark.slow
SMALL = {"image_max_tokens": 40, "ubatch_size": 16, "threads": 1, "parallel": 1, "spec_type": "none", "warmup": False}
SMALL |= {"cache_type_k": "f32", "cache_type_v": "f32"}


@pytest.mark.parametrize("kind", KINDS)
def test_rows_are_those_of_transformers(vision_files, kind):
    found = rows_of(encoder_for(*vision_files(kind)))
    np.testing.assert_allclose(found, EXPECTED[f"{kind}-rows"], atol=2e-5, rtol=0)


@slow
def test_the_reference_gives_them_too(vision_files):
    found = rows_of(encoder_for(*vision_files(QWEN), ReferenceBackend()))
    np.testing.assert_allclose(found, EXPECTED[f"{QWEN}-rows"], atol=2e-5, rtol=0)


@slow
@pytest.mark.parametrize(("type", "tolerance"), [("f16", 0.002), ("bf16", 0.015), ("q8_0", 0.03)])
def test_smaller_types_stay_near(vision_files, type, tolerance):
    encoder = encoder_for(*vision_files(QWEN, type=type))
    assert type.upper() in [format.name for format in encoder.projector.formats]
    assert distance(rows_of(encoder), EXPECTED[f"{QWEN}-rows"]) < tolerance


@slow
@pytest.mark.parametrize("kind", KINDS)
def test_the_prompt_and_its_logits_are_those_of_transformers(vision_files, kind):
    (model, projector) = vision_files(kind)
    events = queue.SimpleQueue()
    first, second = ({"type": "image", "image": discs(*size)} for size in EXPECTED["images"])
    words = [{"type": "text", "text": text} for text in ("first ", " and then ", " which one is the better?")]
    chat = Chat([{"role": "user", "content": [words[0], first, words[1], second, words[2]]}])
    with jinfer.LLM(model, mmproj=projector, **SMALL) as llm:
        request = llm._input_processor.chat(chat, Sampling()).request
        llm._engine.submit(Request(request.prompt, Sampling(max_tokens=0), 0, images=request.images), events.put)
        logits = []
        while not isinstance(event := events.get(timeout=60), TokenEvent):
            logits += list(event.rows) if isinstance(event, Logits) else []
    assert list(request.prompt) == EXPECTED[f"{kind}-prompt"].tolist()
    np.testing.assert_allclose(logits[::-4][::-1], EXPECTED[f"{kind}-logits"], atol=1e-4, rtol=0)


def test_an_older_file_with_its_layers_exchanged(vision_files, tmp_path):
    model, projector = vision_files(IDEFICS)
    names = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
    tensors = {".".join(names.get(x, x) for x in name.split(".")): data for name, data in decoded(projector).items()}
    old = edited(projector, tmp_path / "old.gguf", {"clip.vision.feed_forward_length": 7}, tensors)
    np.testing.assert_array_equal(rows_of(encoder_for(model, old)), rows_of(encoder_for(model, projector)))


@slow
def test_no_size_compiles_and_the_bucket_changes_nothing(vision_files):
    encoder = encoder_for(*vision_files(QWEN), max_tokens=256)
    compiled = []
    assert list(encoder.programs) == [64, 256]
    images = [discs(width, height) for width, height in [(256, 256), (260, 300), (33, 900), (900, 900)]]

    def count(event, *_, **__):
        if "compile" in event:
            compiled.append(event)

    jax.monitoring.register_event_duration_secs_listener(count)
    try:
        found = [rows_of(encoder, [image]) for image in images]
        assert [len(rows) for rows in found] == [64, 72, 28, 256] and not compiled
        larger = encoder_for(*vision_files(QWEN), max_tokens=100)
        assert compiled
    finally:
        jax.monitoring.unregister_event_duration_listener(count)
    np.testing.assert_array_equal(rows_of(larger, images[:3]), np.concatenate(found[:3]))


@pytest.fixture(scope="module")
def hollow(tmp_path_factory):
    """The 27B's model and projector, with holes for weights."""
    model, projector = (tmp_path_factory.mktemp("hollow") / name for name in ("model.gguf", "mmproj.gguf"))
    write_hollow(model, "27B", "Q8_0", layers=4)
    writer, weights = describe_tower("27B")
    size = write_header(writer, projector, [(w, stored_type(w, gguf.GGMLQuantizationType.F16)) for w in weights])
    with projector.open("ab") as file:
        file.truncate(file.tell() + size + 32 * len(weights))
    return read_header(projector), read_header(model)


@slow
@pytest.mark.parametrize("native", [True, False])
def test_the_estimate_of_memory_is_a_near_upper_bound(hollow, native, monkeypatch):
    projector = read_projector(*hollow)
    backend = choose_backend(1) if native else ReferenceBackend()
    monkeypatch.setattr(type(projector), "buckets", [projector.most_tokens])
    encoder = VisionEncoder(projector, DeviceMesh(jax.devices()[:1], backend, backend, True))
    ((embedding, blocks, merger),) = encoder.programs.values()
    weights = encoder.weights

    def held(tree):
        return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))

    def beside(program, own):
        memory = program.run.memory_analysis()
        return memory.argument_size_in_bytes - held(own) + memory.output_size_in_bytes + memory.temp_size_in_bytes

    most = max(map(beside, [embedding, blocks[0], merger], [weights.embedding, weights.blocks[0], weights.merger]))
    assert projector.most_tokens == 4096 and len({id(block) for block in blocks}) <= 2
    assert most <= projector.working_bytes(native) <= (1.25 if native else 1.75) * most  # a GPU holds more copies
    assert (
        held(weights)
        <= projector.bytes_on(backend.weight_bytes, native) - projector.working_bytes(native)
        <= 1.01 * held(weights)
    )


_ONES = np.ones((4, 4), np.float32)


@pytest.mark.parametrize(
    ("metadata", "tensors", "cause"),
    [
        ({"general.architecture": "llama"}, {}, "not a projector but a 'llama' model"),
        ({"clip.has_vision_encoder": None}, {}, "no encoder for images"),
        ({"clip.projector_type": "pixtral"}, {}, "'pixtral' are not supported; known: qwen3vl_merger, idefics3"),
        ({"clip.use_gelu": None}, {}, "activation"),
        ({"clip.use_silu": True}, {}, "clip.use_silu is True"),
        ({"clip.vision.attention.head_count_kv": 1}, {}, "head_count_kv is 1"),
        ({"clip.vision.attention.head_dim": 8}, {}, "head_dim is 8"),
        ({"prism.hadamard.block_size": 32}, {}, "Hadamard"),
        ({"clip.projector_type": "pixtral", "clip.vision.projector_type": "qwen3vl_merger"}, {}, "'pixtral' are not"),
        ({}, {"v.deepstack.1.fc1.weight": _ONES}, "deepstack"),
        ({}, {"mm.2.weight": np.ones((80, 384), np.float32)}, "another model than model.gguf: it gives rows of 80"),
        ({}, {"mm.2.weight": None}, "'mm.2.weight' is missing"),
        ({}, {"v.blk.1.ln2.bias": None}, "'v.blk.1.ln2.bias' is missing"),
        ({}, {"v.blk.1.attn_out.bias": None}, "'v.blk.1.attn_out.bias' is missing"),
        ({}, {"v.patch_embd.weight.1": None}, "'v.patch_embd.weight.1' is missing"),
        ({}, {"v.blk.0.ffn_gate.weight": _ONES}, "'v.blk.0.ffn_gate.weight' has no place"),
        ({}, {"v.position_embd.weight": _ONES}, r"has the shape \[4, 4\], not \[36, 96\]"),
        ({"clip.vision.attention.head_count": 16}, {}, "16 heads"),
        ({"clip.vision.patch_size": 0}, {}, "patch_size is 0"),
        ({"clip.vision.image_std": [0.5, 0.0, 0.5]}, {}, "must be positive"),
        ({"clip.vision.image_mean": [0.5]}, {}, "three numbers"),
    ],
)
def test_a_file_that_cannot_run_is_refused(vision_files, tmp_path, metadata, tensors, cause):
    model, projector = vision_files(QWEN)
    with pytest.raises(ModelError, match=cause):
        encoder_for(model, edited(projector, tmp_path / "bad.gguf", metadata, tensors))


@pytest.mark.parametrize(("kind", "token"), [(QWEN, r"<\|image_pad\|>"), (IDEFICS, "<image>")])
def test_a_model_as_wide_without_the_markers_is_refused(vision_files, tiny_file, kind, token):
    with pytest.raises(ModelError, match=f"a projector for another model .* lacks {token}"):
        encoder_for(tiny_file("llama"), vision_files(kind)[1])


def test_the_bounds_on_tokens(vision_files, tmp_path):
    def bounds(files, *given):
        processor = read_projector(*map(read_header, reversed(files)), *given).processor
        return processor.min_tokens, processor.max_tokens

    model, projector = files = vision_files(QWEN)
    assert [bounds(files), bounds(files, None, 4), bounds(files, 5000)] == [(8, 4096), (4, 4), (5000, 5000)]
    own = {"clip.vision.image_min_pixels": 65536, "clip.vision.image_max_pixels": 1 << 24}
    bounded = model, edited(projector, tmp_path / "bounded.gguf", own)
    assert [bounds(bounded), bounds(bounded, None, 100)] == [(64, 16384), (64, 100)]
    for kind, given, cause in [(QWEN, (9, 8), "more than"), (QWEN, (1, 65537), "limit"), (IDEFICS, (1, 3), "least 4")]:
        with pytest.raises(RequestError, match=cause):
            bounds(vision_files(kind), *given)


@slow
@pytest.mark.parametrize("kind", KINDS)
def test_llama_cpp_sees_the_same_through_our_files(vision_files, llama_cpp, tmp_path, kind):
    """Its resizing is not Pillow's, so Qwen's image needs none, and the other is of one colour."""
    (model, projector) = vision_files(kind)
    path = tmp_path / "image.png"
    (discs(160, 96) if kind == QWEN else Image.new("RGB", (128, 128), "teal")).save(path)
    letters = "root ::= [a-z]+"
    flags = "--image", path, "-p", "Look.", "-n", 12, "--temp", 0, "--grammar", letters, "--ignore-eos", "--jinja"
    command = "llama-mtmd-cli", "-m", model, "--mmproj", projector, "-t", 1, "--no-warmup", *flags
    # On a busy machine, its output now and then differs from that of its other runs.
    theirs = statistics.mode(llama_cpp(*command) for _ in range(3))
    with jinfer.LLM(model, mmproj=projector, **SMALL) as llm:
        content = [{"type": "image", "image": path}, {"type": "text", "text": "Look."}]
        options = {"max_tokens": 12, "temperature": 0, "grammar": letters, "ignore_eos": True}
        assert llm.chat([{"role": "user", "content": content}], **options).text == theirs.strip()
    assert len(set(theirs.strip())) > 3
