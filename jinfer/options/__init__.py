"""Declares every option once. The flags, environment variables, keywords and docs/options.md are made from that."""
