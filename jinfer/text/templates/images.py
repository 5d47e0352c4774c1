"""A prompt with images, as tokens."""

from array import array
from collections.abc import Sequence

from jinfer.errors import ModelError
from jinfer.multimodal.tiles import Grid
from jinfer.text.messages.normalize import IMAGE
from jinfer.text.tokenizer import Tokenizer


def tokenize_with_images(
    prompt: str, outlines: Sequence[Sequence[str | Grid]], placeholder: str, tokenizer: Tokenizer
) -> tuple[Sequence[int], list[int]]:
    """The tokens with each IMAGE replaced by its outline, and where the rows of each grid start among them.

    A placeholder in the prompt's text was typed by somebody, and is spelled out as plain text.
    """
    row, *more = tokenizer.encode(placeholder)
    if more:
        raise ModelError(f"the model's vocabulary lacks {placeholder}, the token that stands for an image")
    text, *later = prompt.split(IMAGE)
    tokens = array("I")
    starts = []
    for outline, following in zip(outlines, later, strict=True):
        for part in [*outline, following]:
            if isinstance(part, str):
                text += part  # tokens may span an outline's text and its neighbours
            else:
                tokens += tokenizer.encode_packed(text, as_text=row)
                starts.append(len(tokens))
                tokens.extend([row] * part.tokens)
                text = ""
    tokens += tokenizer.encode_packed(text, as_text=row)
    before, after = tokenizer.ends_for(tokens)
    tokens[:0] = array("I", before)
    tokens.extend(after)
    return tokens, [len(before) + start for start in starts]
