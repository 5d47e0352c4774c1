"""The tokenizer that a GGUF file describes. Its ids are llama.cpp's."""

import re
from array import array
from collections.abc import Iterable, Iterator

import numpy as np

from jinfer.errors import RequestError
from jinfer.text.chat_format import REPLY_TAGS
from jinfer.text.strings import well_formed
from jinfer.text.tokenizer.encoders import ENCODERS, PREFIX
from jinfer.text.tokenizer.escaping import unescape
from jinfer.weights.header import Header

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)

# Files often name only one of the tokens that end a reply, so the others are known by their spelling.
_END_KEYS = ("eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_END_SPELLINGS = (
    *("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|end|>"),
    *("<end_of_turn>", "<end_of_utterance>", "</s>", "<eos>"),
    *("<|fim_pad|>", "<fim_pad>", "<fim-pad>", "<|repo_name|>", "<|fim_repo|>", "<reponame>", "<|file_sep|>"),
)
_LITERAL_TYPES = UNKNOWN, CONTROL, USER_DEFINED  # these are matched as whole strings, before the encoder runs
_IDS_AT_ONCE = 1 << 20


class Tokenizer:
    """Turns text into token ids and back. It never changes once built, so threads can share it."""

    def __init__(self, header: Header) -> None:
        model = header.get(PREFIX + "model", str)
        if model not in ENCODERS:
            raise header.error(f"unknown tokenizer model {model[:80]!r}; the known ones are {', '.join(ENCODERS)}")
        self._tokens: list[str] = header.get(PREFIX + "tokens", list)
        self.vocab_size = len(self._tokens)
        if not self._tokens:
            raise header.error("the vocabulary is empty")
        ids = dict(zip(self._tokens, range(self.vocab_size), strict=True))
        spelled_ends = [ids[spelling] for spelling in _END_SPELLINGS if spelling in ids]
        types = self._read_types(header)
        types[spelled_ends] = CONTROL
        self._types: list[int] = types.tolist()
        try:
            self._encoder = ENCODERS[model](header, self._tokens, ids)
        except ValueError as error:
            raise header.error(f"the vocabulary is damaged: {' '.join(str(error).split())[:200]}") from None

        self.bos_id = self._read_id(header, "bos", self._encoder.default_bos)
        self.eos_id = self._read_id(header, "eos", self._encoder.default_eos)
        self.adds_bos = header.get(PREFIX + "add_bos_token", bool, self._encoder.adds_bos) and self.bos_id is not None
        self._adds_eos = header.get(PREFIX + "add_eos_token", bool, False)
        ends = [self.eos_id, *(self._read_id(header, key) for key in _END_KEYS), *spelled_ends]
        self.end_ids = frozenset(token_id for token_id in ends if token_id is not None)
        self.suppressed_ids = self._read_suppressed(header)

        literals = np.flatnonzero(np.isin(types, _LITERAL_TYPES)).tolist()
        self._literals = sorted((i for i in literals if self._tokens[i]), key=lambda i: -len(self._tokens[i].encode()))

    def encode(
        self, text: str, *, add_special: bool = False, parse_special: bool = True, as_text: int | None = None
    ) -> list[int]:
        """Returns the token ids of `text`. A lone surrogate counts as U+FFFD.

        `add_special` adds the BOS and EOS that the file asks for. `parse_special` reads control tokens in `text`,
        except for the token `as_text` and those that are escaped.
        """
        return self.encode_packed(text, add_special=add_special, parse_special=parse_special, as_text=as_text).tolist()

    def encode_packed(
        self, text: str, *, add_special: bool = False, parse_special: bool = True, as_text: int | None = None
    ) -> "array[int]":
        """Encodes a text that may be huge. Making or freeing a list of millions of ids would hold the GIL for long."""
        if not isinstance(text, str):
            raise RequestError(f"the text to tokenize must be a string, not {type(text).__name__}")
        ids = array("I")
        for part in self._split_literals(well_formed(text), parse_special, as_text):
            if isinstance(part, int):
                ids.append(part)
            elif plain := unescape(part):
                encoded = self._encoder.encode(plain).astype(np.uintc, copy=False)
                for start in range(0, len(encoded), _IDS_AT_ONCE):
                    ids.frombytes(encoded[start : start + _IDS_AT_ONCE].tobytes())
        if add_special:
            self.add_special_tokens(ids)
        return ids

    def special_spellings(self, template: str) -> set[str]:
        """Lists the tokens that give a conversation its structure under a chat template.

        User-defined tokens count only if they are tags of the chat format. Others, such as runs of spaces or HTML
        tags, are how the model reads ordinary text.
        """

        def is_special(token_id: int) -> bool:
            token = self._tokens[token_id]
            if self._types[token_id] != USER_DEFINED or token in REPLY_TAGS or token.startswith("<|"):
                return True
            return token.startswith(("<", "[")) and token in template

        return {self._tokens[token_id] for token_id in self._literals if is_special(token_id)}

    def add_special_tokens(self, ids: "array[int]") -> int:
        """Adds the BOS and EOS that the file asks for, in place. Returns the number of tokens that it put in front."""
        added = 0
        if self.adds_bos and self.bos_id is not None and self.bos_id not in ids[:1]:
            ids.insert(0, self.bos_id)
            added = 1
        if self._adds_eos and self.eos_id is not None:
            ids.append(self.eos_id)
        return added

    def decode(self, ids: Iterable[int], *, special: bool = False, continuation: bool = False) -> str:
        """Undoes `encode`. Control tokens show only if `special`, and bytes that are not UTF-8 become U+FFFD.

        SentencePiece puts a space before each run of text, and this takes it off again, unless the ids are a
        `continuation` such as a reply, where a first space parts two words.
        """
        prefixed = self._encoder.space_prefix and not continuation
        starts_run = prefixed
        data = bytearray()
        for token_id in ids:
            piece = self.piece(token_id, special=special)
            is_literal = self._types[token_id] in _LITERAL_TYPES
            data += piece.removeprefix(b" ") if starts_run and not is_literal else piece
            starts_run = prefixed and is_literal
        return data.decode(errors="replace")

    def piece(self, token_id: int, *, special: bool = False) -> bytes:
        """Returns the bytes that one token stands for, which need not be whole characters."""
        if not isinstance(token_id, int | np.integer) or isinstance(token_id, bool):
            raise RequestError(f"a token id must be an integer, not {type(token_id).__name__}")
        if not 0 <= token_id < self.vocab_size:
            raise RequestError(f"token id {token_id} is outside the vocabulary, 0 to {self.vocab_size - 1}")
        token = self._tokens[token_id]
        kind = self._types[token_id]
        if kind == NORMAL:
            return self._encoder.token_bytes(token)
        if kind == BYTE:
            return bytes.fromhex(token[3:5])
        shown = kind == USER_DEFINED or token in REPLY_TAGS or (special and kind in (UNKNOWN, CONTROL))
        return token.encode() if shown else b""

    def _split_literals(self, text: str, parse_special: bool, as_text: int | None) -> list[str | int]:
        """Splits `text` into runs of plain text and the ids of literal tokens, longest token first."""
        parts: list[str | int] = [text] if text else []
        for token_id in self._literals:
            token = self._tokens[token_id]
            if (parse_special or self._types[token_id] == USER_DEFINED) and token_id != as_text and token in text:
                parts = [new for part in parts for new in _split(part, token, token_id)]
        return parts

    def _read_types(self, header: Header) -> np.ndarray:
        types = header.get(PREFIX + "token_type", np.ndarray, np.full(self.vocab_size, NORMAL))
        if len(types) != self.vocab_size:
            raise header.error(f"the vocabulary has {self.vocab_size:,} tokens but {len(types):,} token types")
        if types.dtype.kind not in "iu":
            raise header.error(f"the token types should be whole numbers, not {types.dtype}")
        for token_id in np.flatnonzero(types == BYTE):
            token = self._tokens[token_id]
            if not re.fullmatch(r"<0x[0-9A-Fa-f]{2}>", token):
                raise header.error(f"token {token_id} is marked as a byte but spelled {token[:80]!r}")
        return types.astype(int)

    def _read_suppressed(self, header: Header) -> list[int]:
        """Reads the tokens that must never be sampled. As in llama.cpp, unknown ids are skipped."""
        ids = header.get(PREFIX + "suppress_tokens", np.ndarray, np.zeros(0, int))
        if ids.size and ids.dtype.kind not in "iu":
            raise header.error(f"the suppressed tokens should be whole numbers, not {ids.dtype}")
        return [token_id for token_id in ids.tolist() if 0 <= token_id < self.vocab_size]

    def _read_id(self, header: Header, name: str, default: int | None = None) -> int | None:
        key = f"{PREFIX}{name}_token_id"
        if key not in header.metadata and default is None:
            return None
        token_id = header.get(key, int, default)
        if not 0 <= token_id < self.vocab_size:
            raise header.error(f"{key!r} is {token_id}, outside the vocabulary of {self.vocab_size:,} tokens")
        return token_id


def _split(part: str | int, token: str, token_id: int) -> Iterator[str | int]:
    if isinstance(part, int):
        yield part
        return
    start = 0
    while (found := part.find(token, start)) >= 0:
        if found > start:
            yield part[start:found]
        yield token_id
        start = found + len(token)
    if start < len(part):
        yield part[start:]
