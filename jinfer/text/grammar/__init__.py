"""Constrained decoding: grammars, JSON schemas and their token masks."""
