"""Reads a batch's input, which has one request on each line."""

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

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
RESPONSES = "/v1/responses"
ID_PREFIX = "batch_req_"

_PROMPT_FIELDS = "tools", "instructions", "messages", "input", "prompt"  # in the order that they reach a prompt


@dataclass(frozen=True, slots=True)
class BatchLine:
    """One request of the input. Empty lines and the kind of line ending change neither its number nor its id."""

    number: int
    id: str  # follows from the line's text, so a result shows which line it answers
    custom_id: str | int
    text: bytes
    sort_key: bytes  # puts prompts with a common prefix next to each other
    error: str | None  # why the line is invalid


def read_lines(path: Path) -> Iterator[BatchLine]:
    uses = collections.Counter[str | int]()
    for number, text in enumerate(filter(None, _texts(path)), 1):
        custom_id, sort_key, error = _inspect(text, f"line-{number}")
        if uses[custom_id] and not error:
            error = f"an earlier line has the custom_id {custom_id!r:.80} too"
            sort_key = b""
        uses[custom_id] += 1
        digest = hashlib.sha256(encode([custom_id, uses[custom_id]]) + text).hexdigest()
        yield BatchLine(number, ID_PREFIX + digest[:24], custom_id, text, sort_key, error)


def request_of(line: Fields) -> tuple[str, Fields]:
    """Gives a line's route and body. A line that has no `body` is the body itself."""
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
            for part in file:
                for text in part.splitlines():  # a lone carriage return ends a line too
                    yield text.removeprefix(codecs.BOM_UTF8).strip()
    except OSError as error:
        raise RequestError(f"{path}: {error.strerror}") from None


def _inspect(text: bytes, custom_id: str | int) -> tuple[str | int, bytes, str | None]:
    """Gives a line's custom id, sort key and error. `custom_id` is the default."""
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
    sort_key = IMAGE_STRING.sub(lambda match: hashlib.sha256(match[1]).digest(), prompt.encode(errors="surrogatepass"))
    return custom_id, sort_key, None
