"""Parts a reply into thinking, answer and tool calls as it comes. Where the text is cut never changes the result."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from jinfer.text.parsing.calls import CallDelta, CallLog
from jinfer.text.parsing.scanner import NOTHING, Markers, Reading, Scanner, Trimmer, Write
from jinfer.text.tokenizer.detokenizer import StopFilter
from jinfer.text.tool_parsers.value_rules import ToolParser
from jinfer.text.tools import Tool

THINK = "<think>"
END_THINK = "</think>"
_THINK = Markers([THINK])
_END_THINK = Markers([END_THINK])
# The start of a line, as far as it takes to tell a code fence. It has the fence's marks, and the text after them.
_FENCE = re.compile(r"[ \t]*+(?:(`{3,}+|~{3,}+)([^\n<]*+)(?=.)|(?=[^`~]|``?[^`]|~~?[^~]))", re.DOTALL)

Phase = Literal["start", "thinking", "answer", "calls"]


class Place(NamedTuple):
    """A point in a reply, with all that bears on how the rest is read."""

    part: Literal["thinking", "text"]
    fence: str = ""  # the marks that opened the code block that it lies in


@dataclass(frozen=True)
class ReplyFormat:
    """What a reply may hold, and where its prompt leaves off.

    The reply is free to open its thinking (`free`), starts in thinking that is new (`opened`) or that it continues
    (`thinking`), or is all `answer`.
    """

    start: Literal["free", "opened", "thinking", "answer"] = "free"
    reasoning_format: str = "auto"
    tool_parser: ToolParser | None = None
    tools: Mapping[str, Tool] = field(default_factory=dict)
    constrained: bool = False  # the answer follows a grammar, so tags inside it are its own text

    @cached_property
    def heads(self) -> Markers:
        return (
            Markers(head for name in self.tools for head in self.tool_parser.heads(name))
            if self.tool_parser
            else NOTHING
        )

    @cached_property
    def tag(self) -> Markers:
        """What starts a call anywhere in the answer."""
        return Markers([self.tool_parser.tag]) if self.tools and self.tool_parser and self.tool_parser.tag else NOTHING

    @property
    def tag_in_text(self) -> Markers:
        return NOTHING if self.constrained else self.tag

    @cached_property
    def untagged_heads(self) -> Markers:
        """What starts a call at the start of a line in the answer, outside code blocks."""
        if self.constrained or not self.tool_parser:
            return NOTHING
        return Markers(head for name in self.tools for head in self.tool_parser.untagged_heads(name))

    @cached_property
    def starts_of_calls(self) -> Markers:
        return Markers([*self.tag_in_text.all, *self.untagged_heads.all])

    @cached_property
    def ends_of_text(self) -> Markers:
        """Line breaks are among them only if the start of a line matters."""
        return Markers([*self.tag_in_text.all, "\n"]) if self.untagged_heads.all else self.tag_in_text

    @cached_property
    def ends_of_thinking(self) -> Markers:
        """Thinking may merely mention a tag, so it takes a call's whole head to end it."""
        return Markers([END_THINK, *(self.heads.all if self.tag.all else ())])


class ReplyParser:
    def __init__(self, reply_format: ReplyFormat, place: Place | None = None, stop: Sequence[str] = ()) -> None:
        """It starts with the reply, or at a `place` where another parser was `resting`. It ends at a `stop` string in
        the answer, but not at one in the thinking or in a call."""
        self.scanner = Scanner()
        self.log = CallLog()
        self.phase: Phase = "start"
        self.resting: Place | None = None
        self.entered: list[tuple[Phase, str]] = []  # each change of phase, with the text that was then unread
        self._reply_format = reply_format
        self._inline = reply_format.reasoning_format in ("none", "deepseek-legacy")
        self._reasoning: list[str] = []
        self._text: list[str] = []
        self._stops = StopFilter(stop, self._text.append)
        self._thoughts = Trimmer(self._reasoning.append)
        self._answer = Trimmer(self._stops.write)
        self._fence = place.fence if place else ""
        self._reading = self._read(place.part if place else reply_format.start)
        next(self._reading)

    @property
    def stopped_by(self) -> str | None:
        return self._stops.stopped_by

    def push(self, text: str, *, last: bool = False, cut: bool = False) -> tuple[str, str, list[CallDelta]]:
        """The reasoning, answer and calls that `text` makes certain. A reply is `cut` if the model did not end it."""
        self.scanner.text += text
        self.scanner.ended = last
        self.scanner.cut = cut
        next(self._reading, None)
        if last or self.log.unfinished:
            self._stops.flush()
        parts = "".join(self._reasoning), "".join(self._text), self.log.deltas()
        self._reasoning.clear()
        self._text.clear()
        return parts

    def _read(self, start: str) -> Reading[None]:
        scanner = self.scanner
        if start == "free":
            spaces = yield from scanner.spaces()
            if (yield from scanner.peek(_THINK)):
                self._markup(spaces)
                start = "opened"
            else:
                scanner.text = spaces + scanner.text
        if start in ("opened", "thinking"):
            yield from self._read_thinking(is_new=start == "opened")
        else:
            self._enter("answer")
        if start != "text":
            yield from self._read_leading_calls()
            yield from self._read_line_start()
        yield from self._read_text()

    def _read_thinking(self, is_new: bool) -> Reading[None]:
        scanner = self.scanner
        self._enter("thinking")
        if is_new:
            yield from scanner.spaces()
            if (yield from scanner.peek(_THINK)):
                scanner.take(len(THINK))
                yield from scanner.spaces()
            self._markup(f"{THINK}\n")
        end = yield from self._rest(Place("thinking"), self._reply_format.ends_of_thinking, self._think)
        if end is None:
            self._think(scanner.take())
            self._thoughts.flush()
            return
        self._markup(END_THINK)
        if end == END_THINK:
            scanner.take(len(END_THINK))
            self._enter("answer")
            self._markup((yield from scanner.spaces()))
        else:
            while (yield from self._read_calls()):
                yield from scanner.skip(_END_THINK)
                yield from scanner.spaces()
                if not (yield from scanner.peek(self._reply_format.tag)):
                    break

    def _read_leading_calls(self) -> Reading[None]:
        scanner = self.scanner
        reply_format = self._reply_format
        if reply_format.tools and not reply_format.tag_in_text.all:
            self._answer.write((yield from scanner.spaces()))
            while (yield from scanner.peek(reply_format.tag if reply_format.tag.all else reply_format.heads)):
                if not (yield from self._read_calls()):
                    break

    def _read_text(self) -> Reading[None]:
        scanner = self.scanner
        while marker := (yield from self._rest(Place("text", self._fence), self._reply_format.ends_of_text, self._say)):
            if marker == "\n":
                self._say(scanner.take(1))
                yield from self._read_line_start()
            elif (yield from self._read_calls()):
                yield from self._read_line_start()
            else:
                self._say(scanner.take(1))
        self._say(scanner.take())
        self._answer.flush()

    def _read_line_start(self) -> Reading[None]:
        """Reads calls that lack their opening tag, and notes a code fence. The end of a call counts as a line's."""
        scanner = self.scanner
        reply_format = self._reply_format
        if not reply_format.untagged_heads.all:
            return
        while (yield from scanner.peek(reply_format.tag if self._fence else reply_format.starts_of_calls)):
            if not (yield from self._read_calls()):
                return
        line = yield from scanner.match(_FENCE)
        if not (line and line[1]):
            return
        if not self._fence and "`" not in line[2]:  # or else it is code within a line
            self._fence = line[1]
        elif line[1].startswith(self._fence) and not line[2].strip():
            self._fence = ""

    def _read_calls(self) -> Reading[bool]:
        assert self._reply_format.tool_parser
        if self.stopped_by is not None:
            return False
        self._enter("calls")
        if found := (yield from self._reply_format.tool_parser.read(self.scanner, self._reply_format.tools, self.log)):
            self._answer.drop()
            self._stops.flush()
            self._fence = ""
            yield from self.scanner.spaces()
        return found

    def _rest(self, place: Place, markers: Markers, write: Write) -> Reading[str | None]:
        self.resting = place
        marker = yield from self.scanner.until(markers, write)
        self.resting = None
        return marker

    def _enter(self, phase: Phase) -> None:
        self.phase = phase
        self.entered.append((phase, self.scanner.text))

    def _think(self, text: str) -> None:
        self._markup(text)
        if self._reply_format.reasoning_format != "none":
            self._thoughts.write(text)

    def _markup(self, text: str) -> None:
        if self._inline:
            self._text.append(text)

    def _say(self, text: str) -> None:
        """White space waits only where a call could follow it."""
        self._answer.write(text)
        if not self._reply_format.tag.all:
            self._answer.flush()
