"""Compiles constraints and tools into llguidance's matchers, for one model's vocabulary."""

import bisect
import functools
import json
import logging
import math
import threading
from collections.abc import Iterable, Iterator

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from jinfer.errors import RequestError
from jinfer.text.chat import Constraint
from jinfer.text.grammar import gbnf, lark
from jinfer.text.parsing.tool_parser import ToolParser
from jinfer.text.schemas import MAX_COUNTED_LENGTH, Schema, plain_json, without_long_bounds, without_patterns
from jinfer.text.strings import map_strings, well_formed
from jinfer.text.tokenizer import Tokenizer
from jinfer.text.tools import Tool, ToolSet

log = logging.getLogger(__name__)

CACHED_GRAMMARS = 8  # an agent sends the same tools with every turn

_GAP = r"GAP: /\n{1,2}/"  # between thinking and what follows it
_CONTROL = b"\xff"  # llguidance's mark of a token that is no text


class Vocabulary:
    """The model's tokens as llguidance sees them. A tag that is a token counts as its text."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.size = tokenizer.vocab_size
        self.end_ids = sorted(tokenizer.end_ids)
        if not self.end_ids:
            raise RequestError("the model has no token that ends a reply, so it cannot follow a grammar")
        pieces = [b"" if token in tokenizer.end_ids else tokenizer.piece(token) for token in range(self.size)]
        self.tokens = [piece or _CONTROL + b"<%d>" % token for token, piece in enumerate(pieces)]
        self.eos_token_id = self.end_ids[0]
        self._sorted = sorted(range(self.size), key=self.tokens.__getitem__)
        self._bytes = {piece[0]: token for token, piece in enumerate(pieces) if len(piece) == 1}
        self.compiled = LLTokenizer(TokenizerWrapper(self), eos_token=self.end_ids)

    def __call__(self, text: bytes) -> list[int]:
        """Returns a token for each byte. A byte that has none is left out, as the tokenizer would."""
        return [self._bytes[byte] for byte in text if byte in self._bytes]

    def longer_than(self, start: bytes) -> Iterator[int]:
        """Yields the tokens that begin with `start` and go on."""
        for index in range(bisect.bisect_right(self._sorted, start, key=self.tokens.__getitem__), self.size):
            token = self._sorted[index]
            if not self.tokens[token].startswith(start):
                return
            yield token


def bitmask(size: int, tokens: Iterable[int], *, allowed: bool) -> np.ndarray:
    """Returns a token mask in which `tokens` are the only ones allowed, or the only ones forbidden."""
    bits = np.zeros(math.ceil(size / 32) * 32, bool)
    bits[:size] = not allowed
    bits[list(tokens)] = allowed
    return np.packbits(bits, bitorder="little").view(np.int32)


class GrammarCompiler:
    """Compiles grammars for one vocabulary, which it builds on first use.

    Threads can share it, since each call returns a matcher of its own.
    """

    def __init__(self, tokenizer: Tokenizer, tool_parser: ToolParser) -> None:
        self.tokenizer = tokenizer
        self._tool_parser = tool_parser
        self._lock = threading.Lock()
        self._vocabulary: Vocabulary | None = None
        self._loosened = functools.lru_cache(CACHED_GRAMMARS)(_loosened)
        self._call_rules = functools.lru_cache(CACHED_GRAMMARS)(self._write_call_rules)

    @property
    def vocabulary(self) -> Vocabulary:
        with self._lock:
            if self._vocabulary is None:
                self._vocabulary = Vocabulary(self.tokenizer)
            return self._vocabulary

    def thinking(self) -> LLMatcher:
        """Returns a matcher for a reply that opens its thinking by itself."""
        tag = lark.literal(self._tool_parser.chat_format.think_start)
        return self._matcher("thinking", f"start: {tag} /(?s:.*)/")

    def answer(self, constraint: Constraint, *, after_thinking: bool) -> LLMatcher:
        """Returns a matcher for an answer that follows a JSON schema or a GBNF grammar."""
        start = f"start: GAP? answer\n{_GAP}" if after_thinking else "start: answer"
        if constraint.grammar is not None:
            return self._matcher("the grammar", "\n".join([start, *gbnf.to_lark(constraint.grammar)]))
        schema = plain_json(map_strings(well_formed, constraint.json_schema), "json_schema")
        if not constraint.strict:
            schema = self._loosened(json.dumps(schema))
        return self._matcher("json_schema", f"{start}\nanswer: {lark.json_value(schema)}", exact=constraint.strict)

    def calls(self, tool_set: ToolSet) -> LLMatcher:
        """Returns a matcher for a reply's tool calls."""
        tools = json.dumps([[tool.name, tool.schema, tool.strict] for tool in tool_set.callable.values()])
        return self._matcher("the tools' grammar", self._call_rules(tools, tool_set.required, tool_set.parallel))

    def _write_call_rules(self, tools: str, required: bool, parallel: bool) -> str:
        named = {}
        for name, schema, strict in json.loads(tools):
            enforced = schema if strict else _countable(schema, f"the tool {name!r}")
            named[name] = Tool(name, enforced, strict)
        tool_set = ToolSet([], named, required, parallel)
        return "\n".join(["start: GAP? calls", _GAP, *self._tool_parser.rules(tool_set)])

    def _matcher(self, what: str, rules: str, exact: bool = False) -> LLMatcher:
        """Compiles the rules anew. Copies of a matcher share its lexer, and all fail for good once that has failed."""
        matcher = lark.compile_rules(rules, self.vocabulary.compiled)
        error = lark.compile_error(matcher, exact=exact)
        if error:
            raise RequestError(f"{what} cannot be enforced: {error}")
        return matcher


def _loosened(text: str) -> Schema:
    """Returns as much of a schema as can be enforced, and logs what cannot. An invalid schema is returned as it is."""
    whole = _countable(json.loads(text), "a response format that is not strict")
    first_error = None
    for schema in whole, without_patterns(whole):
        matcher = lark.compile_rules(f"start: {lark.json_value(schema)}")
        first_error = first_error or lark.compile_error(matcher, exact=True)
        if not matcher.is_error():
            if first_error:
                log.warning("a response format that is not strict is enforced only in part: %s", first_error)
            return schema
    return whole


def _countable(schema: Schema, owner: str) -> Schema:
    """Drops the bounds at which a long string would otherwise fail midway, and logs that."""
    kept: Schema = without_long_bounds(schema)
    if kept != schema:
        log.warning("%s is enforced only in part: a maxLength is over %d", owner, MAX_COUNTED_LENGTH)
    return kept
