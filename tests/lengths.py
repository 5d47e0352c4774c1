"""The tiny models are trained on 512 tokens, and some tests need longer conversations."""

from jinfer.models.config import length_override
from jinfer.weights.header import read_header


def longer(path, tokens):
    """Gives the value of `override_kv` that allows so many tokens."""
    return length_override(read_header(path), tokens)


def context_of(path, tokens):
    """Gives the keywords for a KV cache, and a conversation, of so many tokens."""
    return {"ctx_size": tokens, "override_kv": longer(path, tokens)}
