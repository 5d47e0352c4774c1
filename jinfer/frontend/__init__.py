"""Turns a request into tokens, and the engine's events into a reply."""
