"""Tool calls, whole and in pieces."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # a JSON object, unless the reply was cut inside it


@dataclass(frozen=True)
class CallDelta:
    """More of the arguments of the reply's call `index`. A call's first delta, and no other, has its id and name."""

    index: int
    arguments: str
    id: str | None = None
    name: str | None = None
