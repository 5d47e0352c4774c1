"""Reads text that comes in pieces as if it were whole. A parser is a generator that yields when it needs more."""

import bisect
import re
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

SPACES = " \t\r\n"
MAX_MATCH = 512

T = TypeVar("T")
Reading = Generator[None, None, T]
Write = Callable[[str], object]


class Markers:
    """Strings to look for. The one that starts first wins, then the shortest, so cuts in the text do not matter."""

    def __init__(self, markers: Iterable[str] = ()) -> None:
        self.all = tuple(sorted(set(markers)))
        self._starts = re.compile("|".join({re.escape(marker[0]) for marker in self.all}) or "(?!)")

    def find(self, text: str) -> tuple[int, str | None]:
        """Where a marker starts, and which. Without one, where the ending starts that could still become one."""
        for start in self._starts.finditer(text):
            if (marker := self.at(text, start.start())) or self.continues(text, start.start()):
                return start.start(), marker
        return len(text), None

    def at(self, text: str, start: int = 0) -> str | None:
        return next(m for m in self.all if text.startswith(m, start)) if text.startswith(self.all, start) else None

    def continues(self, text: str, start: int = 0) -> bool:
        """Whether a marker starts with the rest of `text`."""
        index = bisect.bisect_left(self.all, rest := text[start:])
        return index < len(self.all) and self.all[index].startswith(rest)


NOTHING = Markers()


class Scanner:
    """`text` is what has come and is not yet read. No method lets it grow without bound."""

    def __init__(self) -> None:
        self.text = ""
        self.ended = False
        self.cut = False  # the end was not the model's choice
        self.awaited = NOTHING  # what the parser is waiting for

    def take(self, count: int | None = None) -> str:
        taken = self.text[:count]
        self.text = self.text[len(taken) :]
        return taken

    def more(self) -> Reading[bool]:
        """Waits for any text. False is the end."""
        while not self.text and not self.ended:
            yield
        return bool(self.text)

    def until(self, markers: Markers, write: Write) -> Reading[str | None]:
        """Writes the text before the next marker, which stays unread. So does a marker's start at the end."""
        while True:
            start, marker = markers.find(self.text)
            write(self.take(start))
            if marker or self.ended:
                return marker
            yield from self._wait_for(markers)

    def peek(self, markers: Markers) -> Reading[str | None]:
        """The marker that comes next, if one does."""
        while not (marker := markers.at(self.text)) and markers.continues(self.text) and not self.ended:
            yield from self._wait_for(markers)
        return marker

    def match(self, pattern: re.Pattern[str]) -> Reading[re.Match[str] | None]:
        """What comes next, unread, if it fits `pattern`, whose matches more text must not be able to change."""
        while not (found := pattern.match(self.text, 0, MAX_MATCH)) and len(self.text) < MAX_MATCH and not self.ended:
            yield
        return found

    def spaces(self) -> Reading[str]:
        parts = []
        while (yield from self.more()) and self.text[0] in SPACES:
            parts.append(self.take(len(self.text) - len(self.text.lstrip(SPACES))))
        return "".join(parts)

    def skip(self, markers: Markers) -> Reading[str | None]:
        """Reads white space, and then a marker if one comes, or as much of one as the text ends with."""
        yield from self.spaces()
        if marker := (yield from self.peek(markers)):
            self.take(len(marker))
        elif self.ended and markers.continues(self.text):
            self.take()
        return marker

    def _wait_for(self, markers: Markers) -> Reading[None]:
        self.awaited = markers
        yield
        self.awaited = NOTHING


class Trimmer:
    """Passes text on, but holds white space at its end until more text follows, so that it can be dropped."""

    def __init__(self, write: Write) -> None:
        self._write = write
        self._spaces: list[str] = []

    def write(self, text: str) -> None:
        if visible := text.rstrip(SPACES):
            self.flush()
            self._write(visible)
        self._spaces.append(text[len(visible) :])

    def flush(self) -> None:
        self._write("".join(self._spaces))
        self.drop()

    def drop(self) -> None:
        self._spaces = []
