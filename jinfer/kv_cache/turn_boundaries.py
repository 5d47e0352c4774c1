"""Where a later prompt is likely to part from this one. Recurrent state cannot rewind, so it is kept there."""

from collections.abc import Sequence

from jinfer.text.tokenizer import Tokenizer

_TURN = "<|im_start|>"
_HEADER_TOKENS = 32  # enough for a role and the tag that follows it
_LOOSE_TOKENS = 4  # at the end of a prompt; they may be tokenized otherwise once text follows
_WORTH_KEEPING = 64


def turn_boundaries(prompt: Sequence[int], tokenizer: Tokenizer) -> set[int]:
    """Positions in the prompt. They are found in its tokens, so that they serve chats and raw prompts alike."""
    opening = tokenizer.encode(_TURN)
    turns = [index + 1 for index, token in enumerate(prompt) if token == opening[0]] if len(opening) == 1 else []

    def is_the_users(turn: int) -> bool:
        header = tokenizer.decode(prompt[turn : turn + _HEADER_TOKENS], special=True)
        return header.startswith("user\n") and not header.startswith("user\n<tool_response>")

    # The header of the reply: a repeat of the prompt, or a history that renders the reply otherwise, parts after it.
    marks = {turns[-1] if turns and len(prompt) - turns[-1] <= _HEADER_TOKENS else len(prompt) - _LOOSE_TOKENS}
    if users := [index for index, turn in enumerate(turns) if is_the_users(turn)]:
        # The tools and the system text, which the next conversation shares.
        marks.update([turns[users[0]]] if turns[users[0]] >= _WORTH_KEEPING else [])
        # The end of the last user message: the next one strips the thinking from every turn after it.
        marks.update(turns[users[-1] + 1 : users[-1] + 2])
    return {mark for mark in marks if 0 < mark < len(prompt)}
