"""Reads the typed parts of a message's content. What a model cannot take becomes a short note."""

import binascii
import logging
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote_to_bytes

from jinfer.errors import RequestError
from jinfer.text.messages import pdf
from jinfer.text.strings import well_formed

log = logging.getLogger(__name__)

TEXT_TYPES = ("text", "input_text", "output_text", "reasoning_text", "summary_text")
MAX_FILE_BYTES = 32 << 20

_IMAGE_TYPES = ("image_url", "image")
_SOURCE_KEYS = ("image_url", "image", "url", "path")  # OpenAI's, then those of transformers
_DATA_URL = re.compile(r"data:([^;,]{0,128})([^,]{0,128}),")
_URL_PIECE = re.compile(r"(?s).{1,65536}[^%]{0,2}")  # it never ends inside an escape such as %20
_PDF_START = "JVBERi"  # "%PDF" in base64


class _UnreadableError(Exception):
    """An attachment gives no text, and the message says why."""


def is_image(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in _IMAGE_TYPES


def source_of(part: Mapping[str, Any]) -> object:
    source = next((part[key] for key in _SOURCE_KEYS if part.get(key) is not None), None)
    return source.get("url") if isinstance(source, Mapping) else source


def left_out(what: str, cause: str = "the model cannot read it") -> str:
    """Logs that something does not reach the model, and returns the note that takes its place."""
    log.warning("%s was left out of a prompt: %s", what, cause)
    return f"[Left out {what}: {cause}]\n"


def text_of(part: object, where: str) -> str:
    """Returns a part's text, or a note if it has none. It knows OpenAI's parts and Anthropic's blocks."""
    if not isinstance(part, Mapping):
        raise _not_a_part(where)
    kind = part.get("type", "text")
    if kind in TEXT_TYPES:
        if not isinstance(part.get("text"), str):
            raise _not_a_part(where)
        return part["text"]
    if kind == "refusal" and isinstance(part.get("refusal"), str):
        return part["refusal"]
    if kind == "tool_reference":
        return f"[The tool {part.get('tool_name', part.get('name'))} is available.]\n"
    return _attachment(part)


def _not_a_part(where: str) -> RequestError:
    return RequestError(
        f'{where} must be a text part, such as {{"type": "text", "text": "Hi"}}, or a part of type "image"'
    )


def _attachment(part: Mapping[str, Any]) -> str:
    """Reads a document, a file or a search result, under its title."""
    fields = {**part, **_mapping(part.get("file"))}
    title = fields.get("title") or fields.get("filename")
    name = f" {title!r:.80}" if title else ""
    what = f"the {part.get('type')!s:.40} part{name}"
    try:
        text = _body({**fields, **_mapping(fields.get("source"))})
    except _UnreadableError as error:
        return left_out(what, str(error))
    if text is None:
        return left_out(what)
    lines = [title, fields.get("source"), fields.get("context"), text]
    return "".join(f"{line}\n" for line in lines if isinstance(line, str) and line)


def _body(fields: Mapping[str, Any]) -> str | None:
    content = fields.get("content", fields.get("text"))
    if isinstance(content, str):
        return content
    if isinstance(content, list | tuple):
        return "\n".join(_inner_text(_mapping(block)) for block in content)
    data = fields.get("file_data", fields.get("data"))
    if not isinstance(data, str):
        return None
    if fields.get("type") == "text":
        return data
    head = _DATA_URL.match(data)
    if (len(data) - (head.end() if head else 0)) * 3 // 4 > MAX_FILE_BYTES:
        raise _UnreadableError(f"it is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
    if head and "base64" not in head[2]:
        pieces = _URL_PIECE.finditer(well_formed(data), head.end())
        return b"".join(unquote_to_bytes(piece[0]) for piece in pieces).decode(errors="replace")
    if head:
        return _decoded(data[head.end() :])
    return _decoded(data) if fields.get("type") in ("base64", "file", "input_file") else None


def _inner_text(block: Mapping[str, Any]) -> str:
    if isinstance(block.get("text"), str):
        return block["text"]
    lines = [block[key] for key in ("title", "url") if isinstance(block.get(key), str)]
    return " ".join(lines) or left_out(f"the {block.get('type')!s:.40} part")


def _decoded(digits: str) -> str | None:
    """Decodes base64 if it holds text. Clients label source files with all sorts of media types, so the bytes tell."""
    if digits.startswith(_PDF_START):
        return _pdf_text(digits)
    try:
        text = binascii.a2b_base64(digits + "==").decode("utf-8-sig")
    except ValueError:
        return None
    return None if not text or "\0" in text else text


def _pdf_text(digits: str) -> str:
    try:
        text, pages_read, pages = pdf.extract(digits.encode("ascii", "ignore"))
    except OSError as error:
        raise _UnreadableError(f"the PDF reader cannot start: {error.strerror}") from None
    if not text:
        is_whole = 0 < pages_read == pages
        raise _UnreadableError("the PDF has no text" if is_whole else "the PDF is broken, locked or over a limit")
    if pages_read < pages:
        rest = f"the PDF from page {pages_read + 1} of {pages}"
        return text + "\n" + left_out(rest, "it is broken or over a limit").rstrip()
    return text


def _mapping(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}
