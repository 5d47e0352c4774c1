"""Tool calls, both whole and as streamed deltas."""

import secrets
from dataclasses import dataclass


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # a JSON object, unless the reply was cut inside it


@dataclass(frozen=True)
class CallDelta:
    """A further piece of the arguments of call `index`. Only a call's first delta has its id and name."""

    index: int
    arguments: str
    id: str | None = None
    name: str | None = None


class CallLog:
    """Collects a reply's calls as a parser reads them."""

    def __init__(self) -> None:
        self.unfinished = False
        self._calls: list[tuple[str, str, list[str]]] = []
        self._sent: list[int] = []  # for each call that a delta has announced, how many of its parts have gone

    def __len__(self) -> int:
        return len(self._calls)

    @property
    def calls(self) -> list[ToolCall]:
        return [ToolCall(id, name, "".join(parts)) for id, name, parts in self._calls]

    def open(self, name: str) -> None:
        self._calls.append((f"call_{secrets.token_hex(12)}", name, []))
        self.unfinished = True

    def write(self, arguments: str) -> None:
        if arguments:
            self._calls[-1][2].append(arguments)

    def close(self) -> None:
        self.unfinished = False

    def deltas(self) -> list[CallDelta]:
        """Returns what has been written since the last call of this method."""
        deltas = []
        for index in range(max(len(self._sent) - 1, 0), len(self._calls)):
            id, name, parts = self._calls[index]
            if index == len(self._sent):
                deltas.append(CallDelta(index, "".join(parts), id, name))
                self._sent.append(len(parts))
            elif len(parts) > self._sent[index]:
                deltas.append(CallDelta(index, "".join(parts[self._sent[index] :])))
                self._sent[index] = len(parts)
        return deltas
