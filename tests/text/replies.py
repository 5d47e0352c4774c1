"""Templates that teach each tool format, tools with awkward schemas, and ways to read and to sample a reply."""

import functools
import json
import random

import numpy as np

from jinfer.options.chat import ChatOptions
from jinfer.text.chat import Chat
from jinfer.text.grammar.compiler import GrammarCompiler
from jinfer.text.parsing.parser import ReplyParser
from jinfer.text.templates.template import CHATML, ChatTemplate
from jinfer.text.tokenizer.tokenizer import NORMAL
from jinfer.text.tool_parsers import select_tool_parser
from jinfer.text.turn import make_grammar, make_turn
from tests.text.vocabularies import byte_level, spelled, tokenizer_of

HI = [{"role": "user", "content": "Hi"}]
QWEN_XML_TEMPLATE = """\
{% for turn in messages %}{{ turn.reasoning_content }}{{ turn.content }}
{% for call in turn.tool_calls or [] %}<function={{ call.function.name }}>
{% for key, value in call.function.arguments | items %}<parameter={{ key }}>
{{ value }}
{% endfor %}{% endfor %}{% endfor %}<think>
{% if enable_thinking is false %}{{ '\\n</think>\\n\\n' }}{% endif %}"""
TEMPLATES = {
    "qwen_xml": QWEN_XML_TEMPLATE,
    "hermes": "{# tools <tool_call> <think> #}" + CHATML,
    "llama": '{# ipython "parameters": #}' + CHATML,
    "smollm": CHATML,
}


def tool(name, required=(), extra=None, **properties):
    schema = {"type": "object", "properties": properties, "required": list(required)} | (extra or {})
    return {"type": "function", "function": {"name": name, "parameters": schema}}


POINT = {"type": "object", "properties": {"x": {"type": "integer"}}, "required": ["x"], "additionalProperties": False}
TOOLS = [
    tool("run", ["command"], command={"type": "string"}, timeout={"type": "integer", "exclusiveMinimum": 0}),
    tool(
        "mix",
        ["code", "on"],
        {"$defs": {"code": {"type": "string"}, "point": POINT}},
        note={"anyOf": [{"type": "string"}, {"type": "null"}]},
        code={"$ref": "#/$defs/code"},
        on={"type": "boolean"},
        size={"type": ["integer", "string"], "minimum": 5},
        path={"type": "array", "items": {"$ref": "#/$defs/point"}, "maxItems": 2},
        mode={"enum": ["1", 2, None, "a b"]},
        short={"type": "string", "maxLength": 3, "pattern": "^[a-c1]+$"},
        again={"$ref": "#/properties/on"},
    ),
    {"type": "function", "function": {"name": "now"}},
    tool("open", extra={"additionalProperties": {"type": "integer"}}, known={"type": "boolean"}),
]
SCHEMAS = {each["function"]["name"]: each["function"].get("parameters", {"maxProperties": 0}) for each in TOOLS}


def turn_of(tool_format, messages=HI, options=None, **fields):
    source = TEMPLATES.get(tool_format, tool_format)
    return make_turn(
        Chat(messages, **fields), ChatOptions().take(options or {}), ChatTemplate(source), select_tool_parser(source)
    )


def read(reply_format, chunks, truncated=False, raw=False):
    """Reasoning, answer and calls, put together from the deltas as a client would."""
    parser = ReplyParser(reply_format)
    reasoning, text, deltas = zip(
        *map(parser.push, chunks), parser.push("", last=True, truncated=truncated), strict=True
    )
    calls = []
    for delta in (delta for each in deltas for delta in each):
        assert bool(delta.id) == bool(delta.name) == (delta.index == len(calls))
        if delta.id:
            calls.append([delta.name, ""])
        calls[delta.index][1] += delta.arguments
    assert calls == [[call.name, call.arguments] for call in parser.log.calls]
    calls = [(name, text if truncated or raw else json.loads(text)) for name, text in calls]
    return "".join(reasoning), "".join(text), calls


@functools.cache
def compiler_for(tool_format):
    """Some of its tokens run on past the end of a tag."""
    vocabulary = byte_level()
    extra = ["<tool_call>", "</tool_call>", ">[", ">{", '>"', ">x", ">\n", ">\n\n", "<function=", "</parameter>", '",']
    extra = [token for token in map(spelled, extra) if token not in vocabulary["tokens"]]
    vocabulary["tokens"] += extra
    vocabulary["token_type"] = np.append(vocabulary["token_type"], [NORMAL] * len(extra))
    return GrammarCompiler(tokenizer_of(vocabulary), select_tool_parser(TEMPLATES[tool_format]))


def allowed(grammar, size):
    [mask] = grammar.allowed()
    return np.ones(size, bool) if mask is None else np.unpackbits(mask.view(np.uint8), bitorder="little")[:size] > 0


def follows(tool_format, text, **fields):
    """Whether the grammar lets a model write `text`, byte by byte, and then end."""
    grammar = make_grammar(turn_of(tool_format, **fields), compiler_for(tool_format))
    vocabulary = compiler_for(tool_format).vocabulary
    for token in vocabulary(text.encode()):
        if not allowed(grammar, vocabulary.size)[token]:
            return False
        grammar.accept(token)
    return allowed(grammar, vocabulary.size)[vocabulary.eos_token_id]


def sample_reply(tool_format, turn, seed, start=""):
    """What a random model writes after `start`. It is fond of closing things, so that it comes to an end."""
    grammar = make_grammar(turn, compiler_for(tool_format))
    tokenizer = compiler_for(tool_format).tokenizer
    vocabulary = compiler_for(tool_format).vocabulary
    rng = random.Random(seed)
    wish = vocabulary(start.encode())
    written = b""
    inputs = ["\n</parameter>\n", "\n</parameter>\n</parameter>", "\n<parameter=", "\n</function>\n</tool_call>"]
    inputs += ["</think>", "</think", '"', "}", "]", ",", "1", "7", "null", "True", "[", "{", "<", "\n", ">"]
    for _ in range(5000):
        mask = allowed(grammar, vocabulary.size)
        if not wish and rng.random() < 0.8:
            wish = vocabulary(rng.choice(inputs).encode()) if rng.random() < 0.8 else [vocabulary.eos_token_id]
        token = wish.pop(0) if wish else -1
        if token < 0 or not mask[token]:
            wish = []
            token = int(rng.choice(np.flatnonzero(mask)))
        if token in tokenizer.end_ids:
            return written.decode(errors="replace")
        grammar.accept(token)
        written += tokenizer.piece(token)
    raise AssertionError(f"no end: {written!r}")
