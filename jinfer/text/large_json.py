"""Reads and writes JSON that may be large. The standard library's C code would hold the GIL for the whole of it."""

import itertools
import json
import json.decoder
import json.scanner
from typing import Any

MAX_NODES = 1 << 19  # lists, objects and keys; the garbage collector walks them all while it holds the GIL

_SMALL = 1 << 20  # characters, too few to hold MAX_NODES
_CHUNKS_AT_ONCE = 4096


def loads(text: str, **options: Any) -> Any:
    """Does what `json.loads` does, and raises a ValueError for more than MAX_NODES."""
    return json.loads(text, cls=None if len(text) <= _SMALL else _PythonDecoder, **options)


def dumps(value: Any, **options: Any) -> str:
    """Does what `json.dumps` does."""
    chunks = json.JSONEncoder(**options).iterencode(value)
    pieces = []
    while piece := "".join(itertools.islice(chunks, _CHUNKS_AT_ONCE)):
        pieces.append(piece)
    return "".join(pieces)


class _PythonDecoder(json.JSONDecoder):
    """Uses the library's scanner in Python, which leaves only single strings to C."""

    def __init__(self, **options: Any) -> None:
        super().__init__(object_pairs_hook=self._object, **options)
        self._nodes = 0
        self.parse_array = self._array
        self.scan_once = json.scanner.py_make_scanner(self)  # type: ignore[attr-defined]

    def decode(self, *arguments: Any, **options: Any) -> Any:
        try:
            return super().decode(*arguments, **options)
        finally:
            vars(self).clear()  # the scanner and this object are a reference cycle

    def _array(self, *arguments: Any) -> Any:
        self._count(1)
        return json.decoder.JSONArray(*arguments)  # type: ignore[attr-defined]

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        self._count(1 + len(pairs))
        return {key: value for key, value in pairs}  # noqa: C416, since `dict` would be one long call

    def _count(self, nodes: int) -> None:
        self._nodes += nodes
        if self._nodes > MAX_NODES:
            raise ValueError(f"it has more lists, objects and keys than the limit of {MAX_NODES:,}")
