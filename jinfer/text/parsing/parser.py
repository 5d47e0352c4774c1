"""Splits a streamed reply into thinking, answer and tool calls. Where the text is split never changes the result."""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from jinfer.text.parsing.calls import CallDelta, CallLog
from jinfer.text.parsing.reply_format import ReplyFormat
from jinfer.text.parsing.scanner import Markers, Reading, Scanner, SpaceTrimmer, Write
from jinfer.text.parsing.stop_strings import StopFilter

# The start of a line, as far as it takes to tell a code fence. The groups are the fence and the text after it.
_FENCE = re.compile(r"[ \t]*+(?:(`{3,}+|~{3,}+)([^\n<]*+)(?=.)|(?=[^`~]|``?[^`]|~~?[^~]))", re.DOTALL)

Phase = Literal["start", "thinking", "answer", "calls"]


class Checkpoint(NamedTuple):
    """A point in a reply from which a new parser can resume."""

    part: Literal["thinking", "text"]
    fence: str = ""  # the fence that opened the code block that it lies in


class ReplyParser:
    """Parses one reply incrementally, from its start or from another parser's `checkpoint`.

    It ends at a `stop` string in the answer, but not at one in the thinking or in a call.
    """

    def __init__(
        self, reply_format: ReplyFormat, checkpoint: Checkpoint | None = None, stop: Sequence[str] = ()
    ) -> None:
        self.scanner = Scanner()
        self.log = CallLog()
        self.phase: Phase = "start"
        self.checkpoint: Checkpoint | None = None  # set while the parser is in plain thinking or text
        self.entered: list[tuple[Phase, str]] = []  # each change of phase, with the text that was then unread
        self._format = reply_format
        self._thinks_inline = reply_format.reasoning_format in ("none", "deepseek-legacy")
        self._reasoning: list[str] = []
        self._text: list[str] = []
        self._stops = StopFilter(stop, self._text.append)
        self._thinking = SpaceTrimmer(self._reasoning.append)
        self._answer = SpaceTrimmer(self._stops.write)
        self._fence = checkpoint.fence if checkpoint else ""
        self._reading = self._read(checkpoint.part if checkpoint else reply_format.start)
        next(self._reading)

    @property
    def stopped_by(self) -> str | None:
        return self._stops.stopped_by

    def push(self, text: str, *, last: bool = False, truncated: bool = False) -> tuple[str, str, list[CallDelta]]:
        """Returns the reasoning, answer and calls that `text` makes certain.

        A reply is `truncated` if the model did not end it.
        """
        self.scanner.text += text
        self.scanner.ended = last
        self.scanner.truncated = truncated
        next(self._reading, None)
        if last or self.log.unfinished:
            self._stops.flush()
        reasoning = "".join(self._reasoning)
        answer = "".join(self._text)
        self._reasoning.clear()
        self._text.clear()
        return reasoning, answer, self.log.deltas()

    def _read(self, start: str) -> Reading[None]:
        scanner = self.scanner
        if start == "free":
            spaces = yield from scanner.spaces()
            if (yield from scanner.peek(self._format.think_start)):
                self._write_inline(spaces)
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
        chat_format = self._format.chat_format
        self._enter("thinking")
        if is_new:
            yield from scanner.spaces()
            if (yield from scanner.peek(self._format.think_start)):
                scanner.take(len(chat_format.think_start))
                yield from scanner.spaces()
            self._write_inline(chat_format.thinking_opening)
        end = yield from self._read_until(self._format.ends_of_thinking, self._write_thinking, Checkpoint("thinking"))
        if end is None:
            self._write_thinking(scanner.take())
            self._thinking.flush()
            return
        self._write_inline(chat_format.think_end)
        if end == chat_format.think_end:
            scanner.take(len(end))
            self._enter("answer")
            self._write_inline((yield from scanner.spaces()))
            return
        while (yield from self._read_calls()):
            yield from scanner.skip(self._format.think_end)
            yield from scanner.spaces()
            if not (yield from scanner.peek(self._format.tag)):
                break

    def _read_leading_calls(self) -> Reading[None]:
        """Reads the calls that start an answer, for the cases in which none can start later."""
        if not self._format.tools or self._format.tag_in_text.all:
            return
        self._answer.write((yield from self.scanner.spaces()))
        starts = self._format.tag if self._format.tag.all else self._format.prefixes
        while (yield from self.scanner.peek(starts)):
            if not (yield from self._read_calls()):
                break

    def _read_text(self) -> Reading[None]:
        while True:
            checkpoint = Checkpoint("text", self._fence)
            marker = yield from self._read_until(self._format.ends_of_text, self._write_answer, checkpoint)
            if not marker:
                break
            if marker == "\n":
                self._write_answer(self.scanner.take(1))
                yield from self._read_line_start()
            elif (yield from self._read_calls()):
                yield from self._read_line_start()
            else:
                self._write_answer(self.scanner.take(1))
        self._write_answer(self.scanner.take())
        self._answer.flush()

    def _read_line_start(self) -> Reading[None]:
        """Reads calls that lack their opening tag, and notes a code fence. The end of a call counts as a line's."""
        if not self._format.untagged_prefixes.all:
            return
        while (yield from self.scanner.peek(self._format.tag if self._fence else self._format.starts_of_calls)):
            if not (yield from self._read_calls()):
                return
        line = yield from self.scanner.match(_FENCE)
        if not line or not line[1]:
            return
        fence, rest = line.groups()
        if not self._fence and "`" not in rest:  # or else it is code within a line
            self._fence = fence
        elif fence.startswith(self._fence) and not rest.strip():
            self._fence = ""

    def _read_calls(self) -> Reading[bool]:
        assert self._format.tool_parser
        if self.stopped_by is not None:
            return False
        self._enter("calls")
        found = yield from self._format.tool_parser.read(self.scanner, self._format.tools, self.log)
        if found:
            self._answer.drop()
            self._stops.flush()
            self._fence = ""
            yield from self.scanner.spaces()
        return found

    def _read_until(self, markers: Markers, write: Write, checkpoint: Checkpoint) -> Reading[str | None]:
        self.checkpoint = checkpoint
        marker = yield from self.scanner.until(markers, write)
        self.checkpoint = None
        return marker

    def _enter(self, phase: Phase) -> None:
        self.phase = phase
        self.entered.append((phase, self.scanner.text))

    def _write_thinking(self, text: str) -> None:
        self._write_inline(text)
        if self._format.reasoning_format != "none":
            self._thinking.write(text)

    def _write_inline(self, text: str) -> None:
        """Writes thinking or its tags into the answer, if the reasoning format keeps them there."""
        if self._thinks_inline:
            self._text.append(text)

    def _write_answer(self, text: str) -> None:
        """Writes a piece of the answer. Trailing white space is held back only if a call could follow it."""
        self._answer.write(text)
        if not self._format.tag.all:
            self._answer.flush()
