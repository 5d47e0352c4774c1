"""The prefix cache on disk. docs/contributing/disk-format.md describes its format.

`cache.DiskCache` is the entry point. It finds rows through `index`, and reads and writes `entries` through `directory`.
"""
