"""Converts between text and token ids, and keeps a client's text from becoming special tokens."""

from jinfer.text.tokenizer.tokenizer import Tokenizer

__all__ = ["Tokenizer"]
