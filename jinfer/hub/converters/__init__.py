"""Maps Hugging Face checkpoints to GGUF. Each architecture has a file, and a line in `registry`.

A converter writes an architecture's metadata keys and lists its tensors. It reads no weights: `hub.convert` does that.
"""
