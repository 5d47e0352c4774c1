"""Drafters, the choice of how much to draft, and the one verifier."""
