import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jinfer.errors import ModelError, RequestError
from jinfer.text.tokenizer.encoders import PRE_TOKENIZERS
from jinfer.text.tokenizer.tokenizer import BYTE, NORMAL, USER_DEFINED, Tokenizer
from jinfer.weights.header import read_header
from tests.text.vocabularies import SNIPPETS, byte_level, mixed_text, sentencepiece, spelled, tokenizer_of, write

MAIN_RULES = ["gpt-2", "llama-bpe", "qwen2", "qwen35", "smollm"]
PUBLIC = ["ggml-vocab-gpt-2.gguf", "ggml-vocab-llama-spm.gguf"]


@pytest.fixture(scope="module", params=[*MAIN_RULES, "sentencepiece"])
def tokenizer(request):
    return tokenizer_of(sentencepiece() if request.param == "sentencepiece" else byte_level(request.param))


@pytest.fixture
def check_against_llama_cpp(llama_cpp, tmp_path):
    def check(path):
        text = mixed_text()
        tokenizer = Tokenizer(read_header(path))
        (tmp_path / "text").write_bytes(text.encode())
        command = ["llama-tokenize", "-m", path, "-f", tmp_path / "text", "--ids", "--no-escape", "--log-disable"]
        assert tokenizer.encode(text, add_special=True) == json.loads(llama_cpp(*command))
        plain = json.loads(llama_cpp(*command, "--no-bos", "--no-parse-special"))
        assert tokenizer.encode(text, parse_special=False) == plain

    return check


@pytest.mark.parametrize("name", PUBLIC)
def test_public_cases(shared_data, name):
    path = shared_data / "tokenizers" / name
    tokenizer = Tokenizer(read_header(path))
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [list(map(int, line.split())) for line in path.with_suffix(".gguf.out").read_text().splitlines()]
    assert len(texts) > 40
    assert [tokenizer.encode(text, parse_special=False) for text in texts] == expected
    assert [tokenizer.decode(ids) for ids in expected] == texts


@pytest.mark.parametrize("name", PUBLIC)
@pytest.mark.slow
def test_public_vocabularies_match_llama_cpp(shared_data, check_against_llama_cpp, name):
    check_against_llama_cpp(shared_data / "tokenizers" / name)


@pytest.mark.parametrize("rule", PRE_TOKENIZERS)
@pytest.mark.slow
def test_each_pre_tokenizer_matches_llama_cpp(check_against_llama_cpp, tmp_path, rule):
    check_against_llama_cpp(write(byte_level(rule), tmp_path / "vocabulary.gguf"))


@pytest.mark.slow
def test_missing_bytes_match_llama_cpp(check_against_llama_cpp, tmp_path):
    check_against_llama_cpp(write(byte_level("smollm", missing=b"\x04\x1c\xf0"), tmp_path / "vocabulary.gguf"))


@pytest.mark.slow
def test_repeated_merges_match_llama_cpp(check_against_llama_cpp, tmp_path):
    vocabulary = byte_level()
    vocabulary["merges"] += vocabulary["merges"][::-1]
    check_against_llama_cpp(write(vocabulary, tmp_path / "vocabulary.gguf"))


@pytest.mark.parametrize("add_space_prefix", [True, False])
@pytest.mark.slow
def test_sentencepiece_matches_llama_cpp(check_against_llama_cpp, tmp_path, add_space_prefix):
    check_against_llama_cpp(write(sentencepiece(add_space_prefix=add_space_prefix), tmp_path / "vocabulary.gguf"))


def test_the_mixed_text_tells_the_pre_tokenizers_apart():
    results = {tuple(tokenizer_of(byte_level(rule)).encode(mixed_text())) for rule in MAIN_RULES}
    assert len(results) == len(MAIN_RULES)


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(SNIPPETS) | st.characters(codec="utf-8", exclude_characters="▁")).map("".join))
def test_decode_undoes_encode(tokenizer, text):
    assert tokenizer.decode(tokenizer.encode(text), special=True) == text
    assert tokenizer.decode(tokenizer.encode(text, parse_special=False)) == text


@pytest.mark.parametrize("unit", [" ", "a", "\n"])
def test_a_run_of_over_a_million_characters(tokenizer, unit):
    text = unit * 1_100_000 + "x"
    ids = tokenizer.encode(text)
    sizes = np.array([len(tokenizer.piece(token_id)) for token_id in range(tokenizer.vocab_size)])
    assert sizes[ids].sum() - len(text) in (0, 1)  # SentencePiece adds a space


def test_a_byte_with_no_token_is_dropped_but_parts_its_neighbours():
    tokenizer = tokenizer_of(byte_level("smollm", missing=b"\x04"))
    assert len(tokenizer.encode("..")) == 1
    assert tokenizer.encode(".\x04.") == tokenizer.encode(".") * 2


def test_control_tokens_need_asking_for_and_user_defined_ones_do_not(tokenizer):
    (control,) = tokenizer.encode("<|im_start|>")
    (think,) = tokenizer.encode("<think>", parse_special=False)
    assert control not in tokenizer.encode("<|im_start|>", parse_special=False)
    assert tokenizer.decode([control, think]) == "<think>"
    assert tokenizer.decode([control, think], special=True) == "<|im_start|><think>"
    assert tokenizer.piece(think + 2, special=True) == b""  # the unused filler


def test_the_longest_literal_is_cut_first():
    vocabulary = byte_level()
    size = len(vocabulary["tokens"])
    vocabulary["tokens"] += ["@@#", "#%%%", ""]
    vocabulary["token_type"] = np.append(vocabulary["token_type"], [USER_DEFINED] * 3)
    tokenizer = tokenizer_of(vocabulary)
    assert tokenizer.encode("@@#%%%@@#") == [*tokenizer.encode("@@"), size + 1, size]


def test_bos_and_eos_are_added_as_the_file_says():
    plain = tokenizer_of(byte_level()).encode("Hello", add_special=True)
    assert 0 not in plain
    both = tokenizer_of(byte_level(add_bos_token=True, add_eos_token=True))
    assert both.encode("Hello") == plain
    assert both.encode("Hello", add_special=True) == both.encode("<s>Hello", add_special=True) == [0, *plain, 1]
    assert tokenizer_of(sentencepiece()).encode("", add_special=True) == [1]
    assert tokenizer_of(byte_level("llama-bpe")).adds_bos
    assert not tokenizer_of(byte_level("llama-bpe", add_bos_token=False)).adds_bos
    assert not tokenizer_of(byte_level("llama-bpe", bos_token_id=None)).adds_bos


def test_end_ids_come_from_keys_and_spellings():
    tokenizer = tokenizer_of(byte_level(eos_token_id=20, eot_token_id=21, fim_pad_token_id=22))
    assert tokenizer.end_ids == {20, 21, 22, *tokenizer.encode("</s><|im_end|>")}
    assert tokenizer_of(byte_level(eos_token_id=None)).eos_id is None


def test_a_continuation_keeps_its_first_space():
    tokenizer = tokenizer_of(sentencepiece())
    assert tokenizer.decode(tokenizer.encode("world"), continuation=True) == " world"


def test_nfc_applies_only_when_the_file_asks():
    plain = tokenizer_of(byte_level())
    composing = tokenizer_of(byte_level() | {"normalizer.nfc": True})
    assert composing.encode("e\u0301") == plain.encode("é") != plain.encode("e\u0301")


def test_a_token_listed_twice_takes_its_last_id():
    vocabulary = byte_level()
    vocabulary["tokens"].append(spelled("x"))
    vocabulary["token_type"] = np.append(vocabulary["token_type"], NORMAL)
    assert tokenizer_of(vocabulary).encode("x") == [len(vocabulary["tokens"]) - 1]


def test_sentencepiece_without_byte_tokens_falls_back_on_the_unknown_token():
    tokenizer = tokenizer_of({"model": "llama", "tokens": ["<unk>", "<s>", "</s>", "▁", "a", "▁a"]})
    assert tokenizer.encode("aé") == [5, 0]


@pytest.mark.parametrize("token_id", [-1, 10**6, 2**70, 1.0, "1", None, True])
def test_bad_ids_are_refused(tokenizer, token_id):
    with pytest.raises(RequestError, match="token id"):
        tokenizer.decode([5, token_id])


def test_numpy_ids_are_accepted(tokenizer):
    assert tokenizer.decode(np.array(tokenizer.encode("Hello"), np.int32)) == "Hello"


def test_a_lone_surrogate_is_the_replacement_character(tokenizer):
    assert tokenizer.encode("a\ud83d b\ude00\ud83d\ude00") == tokenizer.encode("a\ufffd b\ufffd😀")


def test_bytes_are_refused(tokenizer):
    with pytest.raises(RequestError, match="not bytes"):
        tokenizer.encode(b"ab")


@pytest.mark.parametrize(
    ("make", "keys", "cause"),
    [
        (byte_level, {"model": "bert"}, "unknown tokenizer model 'bert'; the known ones are gpt2, llama"),
        (byte_level, {"pre": "tekken"}, "unknown pre-tokenizer 'tekken'; the known ones are .*qwen35"),
        (byte_level, {"pre": None}, "lacks 'tokenizer.ggml.pre'"),
        (byte_level, {"merges": None}, "lacks 'tokenizer.ggml.merges'"),
        (byte_level, {"merges": ["no such"]}, "damaged"),
        (byte_level, {"merges": ["a"]}, "damaged"),
        (byte_level, {"merges": ["~ ~"]}, "damaged"),
        (byte_level, {"tokens": []}, "empty"),
        (byte_level, {"token_type": np.ones(3)}, "but 3 token types"),
        (byte_level, {"eos_token_id": 10**6}, "outside the vocabulary"),
        (byte_level, {"tokens": ["a"], "token_type": np.array([BYTE])}, "marked as a byte"),
        (sentencepiece, {"scores": np.ones(3)}, "but 3 scores"),
    ],
)
def test_a_bad_vocabulary_gets_one_line(make, keys, cause):
    with pytest.raises(ModelError, match=rf"^tiny.gguf: .*{cause}.*\Z"):
        tokenizer_of(make(**keys))
