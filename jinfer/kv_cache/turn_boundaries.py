"""Finds where a later prompt is likely to diverge. Recurrent state cannot be rewound, so a snapshot is taken there."""

from collections.abc import Sequence

from jinfer.text.chat_format import CHAT_FORMATS
from jinfer.text.tokenizer import Tokenizer

_HEADER_TOKENS = 32  # enough for a role and the tag that follows it
_UNSTABLE_TOKENS = 4  # the last tokens of a prompt may be tokenized otherwise once text follows
_MIN_SYSTEM_TOKENS = 64  # a shorter system prompt is not worth a snapshot


def turn_boundaries(prompt: Sequence[int], tokenizer: Tokenizer) -> set[int]:
    """Returns positions in the prompt. They are found in its tokens, so they serve chats and raw prompts alike."""
    turns = []
    for chat_format in CHAT_FORMATS:
        marker = tokenizer.encode(chat_format.turn_start)
        if len(marker) == 1:
            turns = [index + 1 for index, token in enumerate(prompt) if token == marker[0]]
        if turns:
            break

    def is_user_turn(start: int) -> bool:
        header = tokenizer.decode(prompt[start : start + _HEADER_TOKENS], special=True)
        return header.startswith(chat_format.user_header) and not header.startswith(chat_format.tool_result_header)

    # A repeat of the prompt, or a history that renders the reply otherwise, diverges in the header of the reply.
    ends_with_header = bool(turns) and len(prompt) - turns[-1] <= _HEADER_TOKENS
    positions = {turns[-1] if ends_with_header else len(prompt) - _UNSTABLE_TOKENS}
    user_turns = [index for index, start in enumerate(turns) if is_user_turn(start)]
    if user_turns:
        # The next conversation shares the tools and the system prompt.
        system_end = turns[user_turns[0]]
        if system_end >= _MIN_SYSTEM_TOKENS:
            positions.add(system_end)
        # The next user message strips the reasoning from every turn after the last one.
        after_last_user = user_turns[-1] + 1
        if after_last_user < len(turns):
            positions.add(turns[after_last_user])
    return {position for position in positions if 0 < position < len(prompt)}
