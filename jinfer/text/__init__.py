"""Tokenizers, chat templates, grammars and the parsing of replies. Nothing here needs JAX."""
