"""The prefix cache on disk. docs/conversations.md describes the format, which later versions must go on reading."""
