"""The markers with which a family of models structures a conversation: its turns, reasoning and tool calls."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ChatFormat:
    """The markers of one family of models. Each `ToolParser` names the format that it belongs to."""

    thinking_opening: str  # the tag that opens reasoning, with the white space that the template writes after it
    thinking_closing: str  # the tag that closes reasoning, with the white space around it
    call_tags: tuple[str, ...]  # the tags of a tool call that may be tokens of their own
    turn_start: str  # the token that begins every turn
    user_header: str  # what follows `turn_start` in a user's turn
    tool_result_header: str  # what follows `turn_start` in a turn that holds tool results

    @property
    def think_start(self) -> str:
        return self.thinking_opening.strip()

    @property
    def think_end(self) -> str:
        return self.thinking_closing.strip()

    @property
    def reply_tags(self) -> tuple[str, ...]:
        """The tags that a model writes within its own turn."""
        return self.think_start, self.think_end, *self.call_tags


CHATML_FORMAT = ChatFormat(
    thinking_opening="<think>\n",
    thinking_closing="\n</think>\n\n",
    call_tags=("<tool_call>", "</tool_call>"),
    turn_start="<|im_start|>",
    user_header="user\n",
    tool_result_header="user\n<tool_response>",
)

CHAT_FORMATS = (CHATML_FORMAT,)

# Some files mark these as control tokens, but a reply cannot be parsed without them.
REPLY_TAGS = frozenset(tag for chat_format in CHAT_FORMATS for tag in chat_format.reply_tags)
