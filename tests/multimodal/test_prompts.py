"""From a conversation with images to a request. The engine here only checks the length."""

import itertools
import re
import types

import pytest

from jinfer.errors import ContextError, RequestError
from jinfer.frontend.input_processor import MAX_IMAGES, InputProcessor
from jinfer.multimodal.cache import ImageCache
from jinfer.multimodal.processors import QwenProcessor, SmolVLMProcessor
from jinfer.multimodal.tiles import Grid
from jinfer.options.chat import ChatOptions
from jinfer.options.sampling import Sampling
from jinfer.text.chat import Chat
from jinfer.text.templates.template import CHATML
from jinfer.text.tokenizer import Tokenizer
from jinfer.weights.header import read_header
from tests import tiny, tiny_vision
from tests.edit import edited
from tests.multimodal.images import claiming, noise, said, saved

QWEN_PROCESSOR = QwenProcessor(32, 1, 4096)
SMOLVLM_PROCESSOR = SmolVLMProcessor(64, Grid(2, 2), 128, 1, 100)
TWO = saved(noise(64, 32))
SIX = saved(noise(64, 96))  # by their tokens
CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "look", "arguments": "{}"}}]}
AGENT = [said("a", TWO, "b"), CALL, said("c", SIX, role="tool"), said(TWO, TWO)]
PARTS = "{% for p in m.content %}{{ p.text if p.type == 'text' else '(<|image_pad|>)' }}{% endfor %}"


@pytest.fixture(scope="module")
def input_processor(tiny_file, tmp_path_factory):
    folder = tmp_path_factory.mktemp("prompts")
    model = tiny_vision.with_markers(tiny_file("qwen3", "q8_0"), folder / "model.gguf")
    first = {"tokenizer.ggml.add_bos_token": True, "tokenizer.ggml.bos_token_id": tiny.END_OF_TEXT}
    header = read_header(edited(model, folder / "bos.gguf", first))

    def check_length(count):
        if count >= 4096:
            raise ContextError(count, 4096)

    def make(template=None, processor=QWEN_PROCESSOR, strict=True):
        path = folder / "template"
        path.write_text(template or header.metadata["tokenizer.chat_template"])
        model = types.SimpleNamespace(header=header, tokenizer=Tokenizer(header))
        engine = types.SimpleNamespace(model=model, image_cache=processor and ImageCache(processor, 4096), context=4096)
        engine.check_length = check_length
        engine.check = lambda request: None
        return InputProcessor(engine, ChatOptions(chat_template_file=str(path)), Sampling(), opens_files=strict)

    return make


def shown(input_processor, messages, **fields):
    """The prompt after its first token, with [n] for a tile of n rows. Those, and no others, are placeholders."""
    chat = Chat(messages, **fields)
    tokenizer = input_processor.tokenizer
    request = input_processor.chat(chat, Sampling()).request
    (row,) = tokenizer.encode(input_processor.engine.image_cache.placeholder)
    rows = [index for placed in request.images for index in range(placed.start, placed.end)]
    assert rows == [index for index, token in enumerate(request.prompt) if token == row]
    assert input_processor.count(chat) == len(request.prompt) and request.prompt[0] == tiny.END_OF_TEXT
    runs = [(are_rows, list(run)) for are_rows, run in itertools.groupby(request.prompt[1:], lambda t: t == row)]
    text = "".join(f"[{len(run)}]" if are_rows else tokenizer.decode(run, special=True) for are_rows, run in runs)
    return text.replace("<|vision_start|>", "{").replace("<|vision_end|>", "}")


def test_qwens_own_template_writes_the_images(input_processor, shared_data):
    qwen = input_processor((shared_data / "templates/Qwen3.5-4B.jinja").read_text())
    # A message of images alone would be joined to the tool's result.
    text = shown(qwen, [*AGENT[:-1], said(TWO, TWO, "d")], chat_template_kwargs={"add_vision_id": True})
    assert "user\naPicture 1: {[2]}b<|im_end|>" in text and "<tool_response>\ncPicture 2: {[6]}\n</tool_r" in text
    assert "user\nPicture 3: {[2]}Picture 4: {[2]}d<|im_end|>" in text
    assert qwen.render(Chat(AGENT)).count("<|vision_start|><|image_pad|><|vision_end|>") == 4


@pytest.mark.parametrize(
    ("for_tools", "expected"),
    [
        (PARTS, "c([6])"),
        ("{% for p in m.content if p.type == 'text' %}{{ p.text }}{% endfor %}", "c{[6]}"),
        ("{{ raise_exception('no images here') }}", "c{[6]}"),
        ("{{ m.content | tojson }}", "c{[6]}"),
    ],
)
def test_a_tool_result_has_its_image_whatever_the_template_does(input_processor, for_tools, expected):
    branches = "{% if m.content is string %}{{ m.content }}{% elif m.role == 'tool' %}" + for_tools + "{% else %}"
    template = "{# <tool_call> tools #}{% for m in messages %}" + branches + PARTS + "{% endif %};{% endfor %}"
    assert shown(input_processor(template), AGENT) == f"a([2])b;;{expected};([2])([2]);"


def test_a_template_for_text_only(input_processor):
    assert re.findall(r".?\{\[\d\]\}", shown(input_processor(CHATML), AGENT)) == ["a{[2]}", "c{[6]}", "{[2]}", "{[2]}"]


def test_a_template_for_parts_only(input_processor):
    parts_only = input_processor("{% for m in messages %}" + PARTS + ";{% endfor %}")
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    assert shown(parts_only, [*messages, said("c")]) == "a;b;c;"
    assert shown(parts_only, [*messages, said(TWO, "c")]) == "a;b;([2])c;"


def test_a_typed_placeholder_is_text(input_processor):
    typed = "<|image_pad|>"
    qwen = input_processor()
    tools = [{"type": "function", "function": {"name": "look", "description": typed}}]
    text = shown(qwen, [said(typed, SIX, "<|image", "_pad|>", TWO)], tools=tools)
    assert f"user\n{typed}{{[6]}}{typed}{{[2]}}<|im_end|>" in text and text.count(typed) == 3
    assert f"user\n{typed}<|im_end|>" in shown(qwen, [said(typed)])


def test_tiles_come_with_their_names(input_processor):
    smol = input_processor(tiny_vision.chat_template(tiny_vision.IDEFICS), SMOLVLM_PROCESSOR)
    text = shown(smol, [said("<image>", TWO)]).replace("<fake_token_around_image>", "*")
    assert "user\n<image>*<row_1_col_1>[4]*<row_1_col_2>[4]\n\n*<global-img>[4]*<|im_end|>" in text


def test_nothing_is_decoded_to_count_or_for_a_prompt_that_is_too_long(input_processor):
    qwen = input_processor()
    hollow = Chat([said(claiming(2048, 2048))])
    count = qwen.count(Chat([said(TWO)])) - 2 + 4096
    assert qwen.count(hollow) == count
    with pytest.raises(ContextError, match=f"{count} tokens"):
        qwen.chat(hollow, Sampling())
    with pytest.raises(RequestError, match="image 2: the image is damaged"):
        qwen.chat(Chat([said(TWO, claiming(64, 64))]), Sampling())


@pytest.mark.parametrize(
    ("template", "messages", "cause"),
    [
        (None, [said(*[TWO] * (MAX_IMAGES + 1))], "more images than the limit of 1,000"),
        (None, [said("a"), said(TWO, role="assistant")], "cannot be continued"),
        ("{{ messages[-1].content }}", [said(TWO), said(SIX)], "has 2 images, but the chat template writes 1"),
    ],
)
def test_refusals(input_processor, template, messages, cause):
    with pytest.raises(RequestError, match=cause):
        input_processor(template).chat(Chat(messages), Sampling())


def test_a_server_puts_a_note_in_place_of_each_image_that_it_cannot_use(input_processor):
    qwen = input_processor(strict=False)
    messages = [said(SIX, role="system"), said(b"no image", TWO, claiming(64, 64), SIX)]
    request = qwen.chat(Chat(messages), Sampling()).request
    notes = re.findall(r"\[Left out an image: (.*)\]", qwen.tokenizer.decode(request.prompt))
    assert [placed.end - placed.start for placed in request.images] == [2, 6]
    for note, cause in zip(notes, ["a system message", "not a PNG", "damaged"], strict=True):
        assert cause in note


def test_keys_and_salts_share_no_image(input_processor):
    shared = input_processor()

    def tile(owner, salt=None):
        return shared.for_owner(owner).chat(Chat([said(TWO)]), Sampling(cache_salt=salt)).request.images[0].tile

    assert tile("one") is tile("one")
    assert len({tile("one"), tile("two"), tile("one", "salt")}) == 3
