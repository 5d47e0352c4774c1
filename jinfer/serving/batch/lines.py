"""The input: one request a line."""

import codecs
import collections
import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from jinfer.errors import RequestError
from jinfer.serving.limits import IMAGE_STRING, SIZE_LIMIT, is_too_large
from jinfer.serving.protocols.fields import Fields, encode, parse

CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
ID_PREFIX = "batch_req_"

_PROMPT_FIELDS = "tools", "instructions", "messages", "input", "prompt"  # in the order that they reach a prompt


@dataclass(frozen=True, slots=True)
class BatchLine:
    """Empty lines and line ends count for nothing, so they change neither a number nor an id."""

    number: int
    id: str  # follows from the line's text, so a result shows which line it answers
    custom_id: str | int
    text: bytes
    order: bytes  # in this order, prompts that begin alike are neighbours
    fault: str | None


def read_lines(path: Path) -> Iterator[BatchLine]:
    uses = collections.Counter[str | int]()
    for number, text in enumerate(filter(None, _texts(path)), 1):
        custom_id, order, fault = _inspect(text, f"line-{number}")
        if uses[custom_id] and not fault:
            fault = f"an earlier line has the custom_id {custom_id!r:.80} too"
        uses[custom_id] += 1
        digest = hashlib.sha256(encode([custom_id, uses[custom_id]]) + text).hexdigest()
        yield BatchLine(number, ID_PREFIX + digest[:24], custom_id, text, b"" if fault else order, fault)


def request_of(line: Fields) -> tuple[str, Fields]:
    """The route and the body. A line with no body is one itself."""
    body = line.get_object("body") if "body" in line.values else line
    line.one_of("method", "POST", default="POST")
    if "url" not in line.values and ("messages" in body.values) == ("prompt" in body.values):
        raise RequestError("a line needs either messages or a prompt")
    url = line.one_of("url", CHAT, COMPLETIONS, RESPONSES, default=CHAT if "messages" in body.values else COMPLETIONS)
    body.values.pop("stream", None)
    return url, body


def _texts(path: Path) -> Iterator[bytes]:
    try:
        with path.open("rb") as file:
            yield from (text.removeprefix(codecs.BOM_UTF8).strip() for part in file for text in part.splitlines())
    except OSError as error:
        raise RequestError(f"{path}: {error.strerror}") from None


def _inspect(text: bytes, custom_id: str | int) -> tuple[str | int, bytes, str | None]:
    try:
        if is_too_large(text):
            raise RequestError(f"the line is larger than {SIZE_LIMIT}")
        line = parse(text)
        custom_id = line.get("custom_id", str, int, default=custom_id)
        _, body = request_of(line)
    except RequestError as error:
        return custom_id, b"", str(error)
    prompt = json.dumps([body.get(name) for name in _PROMPT_FIELDS], sort_keys=True, ensure_ascii=False)
    # Digests keep equal images together as well, without a second copy of each in memory.
    order = IMAGE_STRING.sub(lambda match: hashlib.sha256(match[1]).digest(), prompt.encode(errors="surrogatepass"))
    return custom_id, order, None
