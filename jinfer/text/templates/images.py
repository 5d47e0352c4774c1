"""Tokenizes a prompt that holds images."""

from array import array
from collections.abc import Sequence

from jinfer.errors import ModelError
from jinfer.multimodal.tiles import Grid
from jinfer.text.messages.normalize import IMAGE
from jinfer.text.tokenizer import Tokenizer


def tokenize_with_images(
    prompt: str, replacements: Sequence[Sequence[str | Grid]], placeholder: str, tokenizer: Tokenizer
) -> tuple[Sequence[int], list[int]]:
    """Returns the tokens, with each IMAGE expanded to its replacement, and the position at which each tile starts.

    A placeholder in the prompt's text was typed by somebody, and is spelled out as plain text.
    """
    image_token, *more = tokenizer.encode(placeholder)
    if more:
        raise ModelError(f"the model's vocabulary lacks {placeholder}, the token that stands for an image")
    text, *later = prompt.split(IMAGE)
    tokens = array("I")
    starts = []
    for replacement, following in zip(replacements, later, strict=True):
        for part in [*replacement, following]:
            if isinstance(part, str):
                text += part  # tokens may span a replacement's text and its neighbours
            else:
                tokens += tokenizer.encode_packed(text, as_text=image_token)
                starts.append(len(tokens))
                tokens.extend([image_token] * part.tokens)
                text = ""
    tokens += tokenizer.encode_packed(text, as_text=image_token)
    shift = tokenizer.add_special_tokens(tokens)
    return tokens, [shift + start for start in starts]
