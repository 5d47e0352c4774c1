"""Checks the messages that a client sends, and normalizes their order and content."""
