"""The bookkeeping of the paged KV cache and of recurrent state. The arrays themselves belong to the executor.

- `allocator` allocates and frees pages, evicts the least recently used, and swaps them to the host.
- `prefix_cache` has the page tables of running sequences, and the radix tree of cached pages and snapshots. It is what
  the scheduler calls, and `PrefixCache.free` frees a sequence's pages.
- `disk` keeps the prefix cache across a sleep or a restart.
"""
