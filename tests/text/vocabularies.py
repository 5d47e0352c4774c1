"""Small vocabularies, as GGUF metadata, and text that is hard to tokenize."""

import random
import re
from itertools import pairwise
from pathlib import Path

import gguf
import numpy as np

from jinfer.text.tokenizer.tokenizer import BYTE, CONTROL, NORMAL, UNKNOWN, UNUSED, USER_DEFINED, Tokenizer
from jinfer.weights.header import Header

SNIPPETS = [
    *("def f(x):\n    return x**2  # square\n", "\tif (a != b && c->d) {\r\n\t\t}\r\n", "snake_case", "CamelCase"),
    *("Hello", " world", "it's", "I'M", "we'Ll", "'t", "''", "don\u2019t", "https://a.b/c?d=1&e", "...", "$", " whole"),
    *("你好，世界。", "日本語のテキスト", "한국어", "Привет", "مرحبا", "हिन्दी", "ภาษาไทย", "Führer"),
    *("😀", "👩\u200d👩\u200d👧", "🇫🇷", "❤\ufe0f", "e\u0301", "\u0301\u0323", "a\u0308b", "\ufffd"),
    *("1", "12", "1234567", "3.14", "½", "²", "٣٤٥٦", "Ⅷ", "１２"),
    *(" ", "  ", "     ", " " * 37, " " * 131, "\n", "\n\n", "\r", "\t", " \n ", "\v", "\f"),
    *("\xa0", "\u2003", "\u3000", "\u2028", "\x85", "\u200b", "\ufeff", "\x1c", "\x04", "\x00", "\x7f"),
    *("<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|endoftext|>", "<think>", "</think>", "<|im_", "<", "[PAD6]"),
]
LITERALS = {
    **dict.fromkeys(["<s>", "</s>", "<|im_start|>", "<|im_end|>"], CONTROL),
    **dict.fromkeys(["<think>", "</think>"], USER_DEFINED),
    "[PAD6]": UNUSED,
}
_CHARACTER = gguf.vocab.bytes_to_unicode()


def mixed_text(snippets=3000, seed=0):
    return "".join(random.Random(seed).choices(SNIPPETS, k=snippets))


def spelled(text):
    return "".join(_CHARACTER[byte] for byte in text.encode())


def byte_level(pre="qwen2", missing=b"", **keys):
    """Any two neighbouring bytes of the mixed text can merge, so a word cut in the wrong place changes the ids."""
    alphabet = [_CHARACTER[byte] for byte in range(256) if byte not in missing]
    pairs = sorted(pair for pair in set(pairwise(spelled(mixed_text()))) if set(pair) <= set(alphabet))
    random.Random(0).shuffle(pairs)
    normal = [*alphabet, *map("".join, pairs), spelled(" whole")]  # no merges lead to the last
    return {
        "model": "gpt2",
        "pre": pre,
        "tokens": [*LITERALS, *normal],
        "token_type": np.array([*LITERALS.values()] + [NORMAL] * len(normal), np.int32),
        "merges": [" ".join(pair) for pair in pairs],
        "bos_token_id": 0,
        "eos_token_id": 1,
    } | keys


def sentencepiece(**keys):
    """Knows the ASCII of the mixed text, in pieces of up to four characters, and has runs of spaces tie on score."""
    text = mixed_text(300).replace(" ", "▁")
    pieces = {text[start : start + size] for start in range(len(text)) for size in range(1, 5)}
    normal = sorted(piece for piece in pieces if re.fullmatch(r"[▁\s\w.(#]+", piece, re.ASCII) and piece.strip("▁"))
    random.Random(0).shuffle(normal)
    spaces = ["▁" * size for size in range(1, 17)]
    special = {"<unk>": UNKNOWN} | LITERALS | {f"<0x{byte:02X}>": BYTE for byte in range(256)}
    return {
        "model": "llama",
        "tokens": [*special, *normal, *spaces],
        "token_type": np.array([*special.values()] + [NORMAL] * len(normal + spaces), np.int32),
        "scores": np.array([0] * len(special) + [-rank for rank in range(len(normal))] + [-1e9] * 16, np.float32),
    } | keys


def header_of(vocabulary, metadata=None):
    keys = {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items() if value is not None}
    return Header(Path("tiny.gguf"), keys | (metadata or {}), {})


def tokenizer_of(vocabulary):
    return Tokenizer(header_of(vocabulary))


def write(vocabulary, path):
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in header_of(vocabulary).metadata.items():
        value = value.tolist() if isinstance(value, np.ndarray) else value
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path
