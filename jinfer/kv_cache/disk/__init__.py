"""The prefix cache on disk. docs/conversations.md describes the format, which later versions must go on reading.

`cache.DiskCache` is the entry point. It finds rows through `index`, and reads and writes `entries` through `directory`.
"""
