"""A seeded sample of each fuzzer's inputs, and one case of each kind of fault that long runs have found."""

import contextlib
import functools
import math
import random

import numpy as np
import pytest

from jinfer.errors import JinferError, ModelError
from jinfer.weights.header import Header, read_header
from tests.fuzz import files, replies
from tests.fuzz.choices import Choices
from tests.text import vocabularies
from tests.text.replies import TOOLS, read, turn_of

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def accepted(target, count):
    """How many of so many inputs are not refused."""
    rng = random.Random(0)
    passed = 0
    for _ in range(count):
        with contextlib.suppress(JinferError):
            target(Choices(rng.randbytes(256)))
            passed += 1
    return passed


@pytest.mark.slow
@pytest.mark.parametrize(("target", "count"), [(replies.reply, 1000), (replies.grammar, 300), (files.vocabulary, 60)])
def test_arbitrary_text_is_read_or_refused(target, count):
    assert count / 10 < accepted(target, count) < count


@pytest.mark.slow
def test_a_damaged_model_loads_or_is_refused(tiny_file, drafter_file, vision_files):
    families = files.families(tiny_file, drafter_file, vision_files)
    assert 10 < accepted(functools.partial(files.model, families=families), 150) < 140


@pytest.mark.parametrize(
    ("key", "value", "refusal"),
    [
        ("qwen35.attention.layer_norm_rms_epsilon", -1.0, "is -1.0, outside 0 to 1"),
        ("qwen35.attention.layer_norm_rms_epsilon", math.nan, "is nan, which is outside the range of F32"),
        ("qwen35.rope.scaling.factor", 5e-324, "outside the range of F32"),
        ("qwen35.ssm.state_size", 2**31 - 1, "outside 1 to 65,536"),
    ],
)
def test_an_absurd_number_is_refused(tiny_file, key, value, refusal):
    header = read_header(tiny_file("qwen35-mtp"))
    with pytest.raises(ModelError, match=refusal):
        files.start(Header(header.path, {**header.metadata, key: value}, header.tensors))


def test_a_drafter_with_a_huge_block_is_refused(drafter_file):
    draft = read_header(drafter_file("dflash2"))
    draft = Header(draft.path, {**draft.metadata, "dflash.block_size": 2**31 - 1}, draft.tensors)
    with pytest.raises(ModelError, match="outside 2 to 256"):
        files.start(read_header(drafter_file("dense")), draft)


def test_an_absurd_vocabulary_is_refused():
    sound = vocabularies.sentencepiece()
    with pytest.raises(ModelError, match="whole numbers, not float64"):
        vocabularies.tokenizer_of(sound | {"token_type": sound["token_type"] * np.nan})
    with pytest.raises(ModelError, match="a token has 100,000 characters"):
        vocabularies.tokenizer_of(sound | {"tokens": [*sound["tokens"][:-1], "a" * 100_000]})


@pytest.mark.parametrize("spaces", [63, 64, 65])
def test_long_white_space_before_a_value_is_read_alike_however_it_is_cut(spaces):
    reply_format = turn_of("qwen_xml", tools=TOOLS).reply_format
    reply = f"<tool_call>\n<function=mix>\n<parameter=unknown>\n{' ' * spaces}[1]\n</parameter>\n</function>"
    assert read(reply_format, reply) == read(reply_format, [reply])
