"""Detects a stop string in an answer that comes in pieces."""

from collections.abc import Iterable, Sequence

from jinfer.text.parsing.scanner import Write


def hold_back(text: str, markers: Iterable[str]) -> tuple[str, str]:
    """Cuts `text` in two, before the longest ending that more text could turn into one of `markers`."""
    cut = len(text)
    for marker in markers:
        start = max(0, len(text) - len(marker) + 1)
        while (start := text.find(marker[0], start, cut)) >= 0:
            if marker.startswith(text[start:]):
                cut = start
            start += 1
    return text[:cut], text[cut:]


class StopFilter:
    """Passes text on up to the first stop string.

    The first is the one that is complete first, or the longest of those, so token boundaries do not matter.
    """

    def __init__(self, stop: Sequence[str], write: Write) -> None:
        self.stopped_by: str | None = None
        self._stop = stop
        self._write = write
        self._held = ""

    def write(self, new: str) -> None:
        if self.stopped_by is not None or not new:
            return
        text = self._held + new
        self._held = ""
        starts = {stop: text.find(stop) for stop in self._stop}
        found = [(start + len(stop), start, stop) for stop, start in starts.items() if start >= 0]
        if found:
            _, start, self.stopped_by = min(found)
            self._write(text[:start])
        else:
            text, self._held = hold_back(text, self._stop)
            self._write(text)

    def flush(self) -> None:
        """Passes on the start of a stop string that will not be completed."""
        self._write(self._held)
        self._held = ""
