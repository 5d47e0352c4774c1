"""Draft models and heads for speculative decoding."""
