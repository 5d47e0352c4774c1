"""Parses a streamed reply into reasoning, answer and tool calls."""
