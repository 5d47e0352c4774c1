"""What a reply may hold, and the markers that its parser looks for."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from jinfer.text.chat_format import CHATML_FORMAT, ChatFormat
from jinfer.text.parsing.scanner import NO_MARKERS, Markers
from jinfer.text.parsing.tool_parser import ToolParser
from jinfer.text.tools import Tool

ReplyStart = Literal["free", "opened", "thinking", "answer"]


@dataclass(frozen=True)
class ReplyFormat:
    """Describes what a reply may hold, and where its prompt leaves off.

    The reply is free to open its thinking (`free`), starts in thinking that is new (`opened`) or that it continues
    (`thinking`), or is all `answer`.
    """

    start: ReplyStart = "free"
    reasoning_format: str = "auto"
    tool_parser: ToolParser | None = None
    tools: Mapping[str, Tool] = field(default_factory=dict)
    constrained: bool = False  # the answer follows a grammar, so tags inside it are its own text

    @property
    def chat_format(self) -> ChatFormat:
        return self.tool_parser.chat_format if self.tool_parser else CHATML_FORMAT

    @cached_property
    def think_start(self) -> Markers:
        return Markers([self.chat_format.think_start])

    @cached_property
    def think_end(self) -> Markers:
        return Markers([self.chat_format.think_end])

    @cached_property
    def prefixes(self) -> Markers:
        """The starts of a call, each up to the end of a tool's name."""
        if not self.tool_parser:
            return NO_MARKERS
        return Markers(prefix for name in self.tools for prefix in self.tool_parser.prefixes(name))

    @cached_property
    def tag(self) -> Markers:
        """The tag that starts a call anywhere in the answer."""
        if self.tools and self.tool_parser and self.tool_parser.tag:
            return Markers([self.tool_parser.tag])
        return NO_MARKERS

    @property
    def tag_in_text(self) -> Markers:
        return NO_MARKERS if self.constrained else self.tag

    @cached_property
    def untagged_prefixes(self) -> Markers:
        """The markers that start a call only at the start of a line, and outside code blocks."""
        if self.constrained or not self.tool_parser:
            return NO_MARKERS
        return Markers(prefix for name in self.tools for prefix in self.tool_parser.untagged_prefixes(name))

    @cached_property
    def starts_of_calls(self) -> Markers:
        return Markers([*self.tag_in_text.all, *self.untagged_prefixes.all])

    @cached_property
    def ends_of_text(self) -> Markers:
        """The markers that interrupt an answer. A line break is one only if the start of a line matters."""
        return Markers([*self.tag_in_text.all, "\n"]) if self.untagged_prefixes.all else self.tag_in_text

    @cached_property
    def ends_of_thinking(self) -> Markers:
        """The markers that end thinking. It may merely mention a call's tag, so only a whole prefix counts."""
        return Markers([*self.think_end.all, *self.prefixes.all]) if self.tag.all else self.think_end
