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
    """A set of strings to look for.

    The one that starts first wins, and then the shortest, so it does not matter where the text is split.
    """

    def __init__(self, markers: Iterable[str] = ()) -> None:
        self.all = tuple(sorted(set(markers)))
        self._starts = re.compile("|".join({re.escape(marker[0]) for marker in self.all}) or "(?!)")

    def find(self, text: str) -> tuple[int, str | None]:
        """Returns the first marker's position, and the marker. Without one, it is where a marker may be starting."""
        for candidate in self._starts.finditer(text):
            start = candidate.start()
            marker = self.at(text, start)
            if marker or self.continues(text, start):
                return start, marker
        return len(text), None

    def at(self, text: str, start: int = 0) -> str | None:
        if not text.startswith(self.all, start):
            return None
        return next(marker for marker in self.all if text.startswith(marker, start))

    def continues(self, text: str, start: int = 0) -> bool:
        """Returns whether a marker starts with the rest of `text`."""
        rest = text[start:]
        index = bisect.bisect_left(self.all, rest)
        return index < len(self.all) and self.all[index].startswith(rest)


NO_MARKERS = Markers()


class Scanner:
    """Holds the `text` that has arrived and is not yet read. No method lets it grow without bound."""

    def __init__(self) -> None:
        self.text = ""
        self.ended = False
        self.truncated = False  # the end was not the model's choice
        self.awaited = NO_MARKERS  # what the parser is waiting for

    def take(self, count: int | None = None) -> str:
        taken = self.text[:count]
        self.text = self.text[len(taken) :]
        return taken

    def more(self) -> Reading[bool]:
        """Waits for any text. Returns False at the end."""
        while not self.text and not self.ended:
            yield
        return bool(self.text)

    def until(self, markers: Markers, write: Write) -> Reading[str | None]:
        """Writes the text before the next marker, and returns the marker.

        The marker stays unread, and so does the start of one at the end of the text.
        """
        while True:
            start, marker = markers.find(self.text)
            write(self.take(start))
            if marker or self.ended:
                return marker
            yield from self._wait_for(markers)

    def peek(self, markers: Markers) -> Reading[str | None]:
        """Returns the marker that comes next, if one does, and leaves it unread."""
        while True:
            marker = markers.at(self.text)
            if marker or self.ended or not markers.continues(self.text):
                return marker
            yield from self._wait_for(markers)

    def match(self, pattern: re.Pattern[str]) -> Reading[re.Match[str] | None]:
        """Matches what comes next, and leaves it unread. More text must not be able to change a match of `pattern`."""
        while True:
            found = pattern.match(self.text, 0, MAX_MATCH)
            if found or self.ended or len(self.text) >= MAX_MATCH:
                return found
            yield

    def spaces(self) -> Reading[str]:
        parts = []
        while (yield from self.more()) and self.text[0] in SPACES:
            parts.append(self.take(len(self.text) - len(self.text.lstrip(SPACES))))
        return "".join(parts)

    def skip(self, markers: Markers) -> Reading[str | None]:
        """Reads white space, and then a marker if one comes, or as much of one as the text ends with."""
        yield from self.spaces()
        marker = yield from self.peek(markers)
        if marker:
            self.take(len(marker))
        elif self.ended and markers.continues(self.text):
            self.take()
        return marker

    def _wait_for(self, markers: Markers) -> Reading[None]:
        self.awaited = markers
        yield
        self.awaited = NO_MARKERS


class SpaceTrimmer:
    """Passes text on, but holds white space at its end until more text follows, so that it can be dropped."""

    def __init__(self, write: Write) -> None:
        self._write = write
        self._spaces: list[str] = []

    def write(self, text: str) -> None:
        visible = text.rstrip(SPACES)
        if visible:
            self.flush()
            self._write(visible)
        self._spaces.append(text[len(visible) :])

    def flush(self) -> None:
        self._write("".join(self._spaces))
        self.drop()

    def drop(self) -> None:
        self._spaces = []
