"""GGUF headers and tensor formats."""
