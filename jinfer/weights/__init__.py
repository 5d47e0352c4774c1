"""Reads GGUF files: their headers, tensor types and bytes, and hashes that identify them."""
