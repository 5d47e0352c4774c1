import json

import gguf
import pytest
from gguf import TokenType
from tokenizers import Tokenizer

from jinfer.hub.convert import convert
from tests.hub.support import edit_json, refusal
from tests.tiny import CHAT_TEMPLATE, END_OF_TEXT, IM_END, IM_START, MERGES, QWEN2_SPLIT

TEXT = "hello the  thing's\n\n in 12345 café 你好"
WORDS = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
PREPEND_AND_REPLACE = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, REPLACE]}


def steps(first, then=WORDS):
    return {"type": "Sequence", "pretokenizers": [first, then]}


def split(pattern):
    first = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    return steps(first, WORDS | {"use_regex": False})


def metaspace(scheme):
    return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}


def starting_with(token, id):
    single = [{"SpecialToken": {"id": token, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    pair = [*single, {"Sequence": {"id": "B", "type_id": 0}}]
    special = {token: {"id": token, "ids": [id], "tokens": [token]}}
    return {"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": special}


RULES = {
    "qwen2": split(QWEN2_SPLIT),
    "qwen35": split(QWEN2_SPLIT.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")),
    "llama-bpe": split(QWEN2_SPLIT.replace(r"|\p{N}|", r"|\p{N}{1,3}|")),
    "smollm": steps({"type": "Digits", "individual_digits": True}),
    "gpt-2": WORDS,
}


@pytest.fixture
def keys(llama, out):
    """Converts with the given changes to tokenizer.json, and returns the tokenizer's keys."""

    def read(**changes):
        edit_json(llama / "tokenizer.json", **changes)
        convert(llama, out, "f16")
        fields = gguf.GGUFReader(out).fields
        return {key.removeprefix("tokenizer.").removeprefix("ggml."): fields[key].contents() for key in fields}

    return read


@pytest.fixture
def assert_same_ids(llama, out, llama_cpp):
    def check():
        expected = Tokenizer.from_file(str(llama / "tokenizer.json")).compile().encode(TEXT).ids
        assert json.loads(llama_cpp("llama-tokenize", "-m", out, "-p", TEXT, "--ids")) == list(expected)

    return check


def test_tokens_types_and_padding(llama, keys):
    tokenizer = json.loads((llama / "tokenizer.json").read_bytes())
    plain = [{"id": 274, "content": "<think>", "special": False}, {"id": 275, "content": "<|fim|>", "special": False}]
    model = tokenizer["model"] | {"merges": [merge.split() for merge in MERGES]}
    found = keys(added_tokens=tokenizer["added_tokens"] + plain, model=model)
    assert list(zip(found["tokens"], found["token_type"], strict=True))[IM_END : IM_END + 4] == [
        ("<|im_end|>", TokenType.CONTROL),
        ("[PAD273]", TokenType.UNUSED),
        ("<think>", TokenType.USER_DEFINED),
        ("<|fim|>", TokenType.CONTROL),
    ]
    assert len(found["tokens"]) == 288 and found["merges"] == MERGES
    assert not found["normalizer.nfc"] and keys(normalizer={"type": "NFC"})["normalizer.nfc"]


@pytest.mark.parametrize("rule", RULES)
def test_pre_tokenizers(keys, assert_same_ids, rule):
    assert keys(pre_tokenizer=RULES[rule])["pre"] == rule
    assert_same_ids()


@pytest.mark.parametrize(
    ("normalizer", "splitter", "prefix"),
    [
        (PREPEND_AND_REPLACE, None, True),
        (REPLACE, None, False),
        (None, metaspace("first"), True),
        (None, metaspace("never"), False),
    ],
)
def test_sentencepiece(keys, assert_same_ids, normalizer, splitter, prefix):
    # The ids are in another order than the merges: "▁th" + "e" loses to "h" + "e".
    merges = ["h e", "▁ t", "▁t h", "▁t he", "l l", "i n", "▁ in"]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁thelin"]
    pieces += sorted((merge.replace(" ", "") for merge in merges), reverse=True)
    vocab = {piece: id for id, piece in enumerate(pieces)}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    found = keys(
        model={"type": "BPE", "vocab": vocab, "merges": merges, "byte_fallback": True, "unk_token": "<unk>"},
        added_tokens=[{"id": id, "content": pieces[id]} | flags for id in range(3)],
        normalizer=normalizer,
        pre_tokenizer=splitter,
        post_processor=starting_with("<s>", 1),
        decoder=None,
    )
    assert (found["model"], found["add_space_prefix"], found["bos_token_id"]) == ("llama", prefix, 1)
    assert found["token_type"][:4] == [TokenType.UNKNOWN, TokenType.CONTROL, TokenType.CONTROL, TokenType.BYTE]
    assert found["scores"][vocab["he"]] > found["scores"][vocab["▁t"]] > found["scores"][vocab["▁in"]]
    assert_same_ids()


def test_special_ids(llama, keys):
    edit_json(llama / "generation_config.json", eos_token_id=[END_OF_TEXT, IM_END, 10_000])
    found = keys()
    ids = {key.removesuffix("_token_id"): id for key, id in found.items() if key.endswith("_token_id")}
    assert ids == {"bos": END_OF_TEXT, "eos": IM_END, "eot": END_OF_TEXT, "padding": END_OF_TEXT}
    assert not found["add_bos_token"] and not found["add_eos_token"]
    found = keys(post_processor={"type": "Sequence", "processors": [WORDS, starting_with("<|im_start|>", IM_START)]})
    assert found["add_bos_token"] and found["bos_token_id"] == IM_START


def test_chat_templates(llama, keys):
    assert keys()["chat_template"] == CHAT_TEMPLATE
    named = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}]
    edit_json(llama / "tokenizer_config.json", chat_template=named)
    found = keys()
    assert (found["chat_template"], found["chat_template.tool_use"]) == ("plain", "tools")
    (llama / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfone\r\ntwo")
    assert keys()["chat_template"] == "one\ntwo"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"pre_tokenizer": split(r"\w+")}, "known: qwen2, qwen35, llama-bpe, smollm, gpt-2"),
        ({"pre_tokenizer": WORDS | {"add_prefix_space": True}}, "pre-tokenizer is not supported"),
        ({"pre_tokenizer": None}, "pre-tokenizer is not supported"),
        ({"normalizer": {"type": "Lowercase"}}, "Lowercase"),
        ({"model": {"type": "Unigram"}}, "Unigram"),
        ({"model": {"type": "BPE"}}, "damaged"),
        ({"added_tokens": [{"id": 288, "content": "<late>"}]}, "the embedding has 288 rows"),
    ],
)
def test_tokenizers_that_would_give_wrong_ids(keys, changes, cause):
    assert cause in refusal(keys, **changes)
