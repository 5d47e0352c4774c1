"""Encodes plain text for the two kinds of GGUF vocabulary: byte-level BPE and SentencePiece."""

from dataclasses import dataclass

import numpy as np
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers

from jinfer.text.strings import in_pieces
from jinfer.weights.header import Header

PREFIX = "tokenizer.ggml."
MAX_PIECE = 512  # characters, which is SentencePiece's own limit; finding a piece's merges takes their square


@dataclass(frozen=True)
class PreTokenizer:
    """Describes how byte-level BPE splits text into the words within which it merges."""

    pattern: str
    single_digits: bool = False  # digits are cut out before the pattern applies
    whole_words: bool = False  # a word that is a token is taken without merging
    adds_bos: bool = False


# `tokenizers` knows these spellings and runs them without a regex engine, so keep them to the letter.
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_WORD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
# This one needs the engine, whose stack a million spaces would overflow if it did not take them in strides.
_QWEN35 = _WORD + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|(?:\s{64}(?=\s\s))*\s+(?!\S)|\s+"

PRE_TOKENIZERS = {
    **dict.fromkeys(["gpt-2", "phi-2"], PreTokenizer(_GPT2)),
    **dict.fromkeys(
        ["llama-bpe", "llama3", "llama-v3", "falcon3", "falcon-h1", "pixtral", "midm-2.0", "lfm2"],
        PreTokenizer(_WORD + r"\p{L}+|\p{N}{1,3}" + _REST, whole_words=True, adds_bos=True),
    ),
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen"], PreTokenizer(_WORD + r"\p{L}+|\p{N}" + _REST)),
    "qwen35": PreTokenizer(_QWEN35),
    "smollm": PreTokenizer(_GPT2, single_digits=True),
}

# Printable bytes spell themselves, and the others take the code points from U+0100 on.
_HIDDEN = [*range(33), *range(127, 161), 173]
BYTE_CHARACTERS = [chr(256 + _HIDDEN.index(byte) if byte in _HIDDEN else byte) for byte in range(256)]
_BYTE_OF = {character: bytes([byte]) for byte, character in enumerate(BYTE_CHARACTERS)}


class ByteLevel:
    """The `gpt2` model: merges listed by rank, over the bytes of each word."""

    default_bos = default_eos = None
    space_prefix = False

    def __init__(self, header: Header, tokens: list[str], ids: dict[str, int]) -> None:
        name = header.get(PREFIX + "pre", str)
        if name not in PRE_TOKENIZERS:
            raise header.error(
                f"unknown pre-tokenizer {name[:80]!r}; the known ones are {', '.join(sorted(PRE_TOKENIZERS))}"
            )
        pre_tokenizer = PRE_TOKENIZERS[name]
        self.adds_bos = pre_tokenizer.adds_bos

        # A byte with no token still parts its neighbours, as in llama.cpp: it gets a spare id, dropped after merging.
        self._size = len(tokens)
        missing = [character for character in BYTE_CHARACTERS if character not in ids]
        self._lossy = bool(missing)
        if missing:
            ids = ids | {character: spare for spare, character in enumerate(missing, self._size)}
        listed = dict.fromkeys(header.get(PREFIX + "merges", list))  # a repeated merge keeps its first rank
        merges = [merge.partition(" ")[::2] for merge in listed]
        spec = tokenizers.Tokenizer(models.BPE(ids, merges, ignore_merges=pre_tokenizer.whole_words, byte_level=True))
        words = pre_tokenizers.Split(tokenizers.Regex(pre_tokenizer.pattern))
        digits = pre_tokenizers.Digits(individual_digits=True)
        spec.pre_tokenizer = pre_tokenizers.Sequence([digits, words]) if pre_tokenizer.single_digits else words
        if header.get(PREFIX + "normalizer.nfc", bool, False):
            spec.normalizer = normalizers.NFC()
        self._compiled = spec.compile()

    def encode(self, text: str) -> np.ndarray:
        ids = np.from_dlpack(self._compiled.encode(text).ids_dlpack)
        return ids[ids < self._size] if self._lossy else ids

    def token_bytes(self, token: str) -> bytes:
        return b"".join([_BYTE_OF.get(character) or character.encode() for character in token])


class SentencePiece:
    """The `llama` model: neighbours merge in the order of their joined token's score, and the rest become bytes."""

    default_bos = 1
    default_eos = 2
    adds_bos = True

    def __init__(self, header: Header, tokens: list[str], ids: dict[str, int]) -> None:
        self.space_prefix = header.get(PREFIX + "add_space_prefix", bool, True)
        scores = header.get(PREFIX + "scores", np.ndarray, np.zeros(len(tokens)))
        if len(scores) != len(tokens):
            raise header.error(f"the vocabulary has {len(tokens):,} tokens but {len(scores):,} scores")
        longest = max(map(len, tokens))
        if longest > MAX_PIECE:
            raise header.error(f"a token has {longest:,} characters, over the limit of {MAX_PIECE}")

        # Of equal scores the leftmost pair should win. Ranks cannot say so, but putting long left halves first
        # has that effect where ties matter: in runs of one character, such as indentation.
        ranked = sorted(
            (-score, -cut, token[:cut], token[cut:])
            for token, score in zip(tokens, scores.tolist(), strict=True)
            for cut in range(1, len(token))
            if token[:cut] in ids and token[cut:] in ids
        )
        unknown = header.get(PREFIX + "unknown_token_id", int, 0)
        unknown_token = tokens[unknown] if 0 <= unknown < len(tokens) else None
        model = models.BPE(ids, [merge[2:] for merge in ranked], unk_token=unknown_token, byte_fallback=True)
        self._compiled = tokenizers.Tokenizer(model).compile()

    def encode(self, text: str) -> np.ndarray:
        if self.space_prefix:
            text = " " + text
        marked = "".join(piece.replace(" ", "▁") for piece in in_pieces(text))
        return np.from_dlpack(self._compiled.encode(marked).ids_dlpack)

    def token_bytes(self, token: str) -> bytes:
        return token.replace("▁", " ").encode()


ENCODERS: dict[str, type[ByteLevel | SentencePiece]] = {"gpt2": ByteLevel, "llama": SentencePiece}
