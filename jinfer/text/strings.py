"""Operations on the strings that a client sends."""

from collections.abc import Callable, Mapping
from typing import Any

from jinfer.errors import RequestError


def well_formed(text: str) -> str:
    """Replaces each lone surrogate with U+FFFD. JavaScript clients leave one where they cut text inside an emoji."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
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
