"""Operations on the strings that a client sends."""

import codecs
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from jinfer.errors import RequestError

_PIECE = 1 << 17  # characters


def in_pieces(text: str) -> Iterator[str]:
    """Cuts a text so that a slow call, which holds the GIL, can take it a piece at a time."""
    return (text[start : start + _PIECE] for start in range(0, len(text), _PIECE))


def well_formed(text: str) -> str:
    """Replaces each lone surrogate with U+FFFD. JavaScript clients leave one where they cut text inside an emoji."""
    try:
        for piece in in_pieces(text):
            piece.encode()
    except UnicodeEncodeError:
        units = (piece.encode("utf-16-le", "surrogatepass") for piece in in_pieces(text))
        return "".join(codecs.iterdecode(units, "utf-16-le", "replace"))
    return text


def map_strings(change: Callable[[str], str], value: Any) -> Any:
    """Copies nested mappings and lists with `change` applied to every string, keys included."""

    def visit(node: Any) -> Any:
        if isinstance(node, str):
            return change(node)
        if isinstance(node, Mapping):
            return {visit(key): visit(child) for key, child in node.items()}
        if isinstance(node, list):
            return [visit(child) for child in node]
        if isinstance(node, tuple):
            return tuple(visit(child) for child in node)
        return node

    try:
        return visit(value)
    except RecursionError:
        raise RequestError("the request is nested too deeply") from None
