"""The bookkeeping of the paged KV cache and of recurrent state. The arrays themselves belong to the executor.

- `allocator` allocates and frees pages, evicts the least recently used, and swaps them to the host.
- `page_table` lists the pages of a running sequence.
- `radix_tree` holds cached pages and snapshots of recurrent state by their tokens.
- `prefix_cache` joins those three, and is what the scheduler calls. `PrefixCache.free` frees a sequence's pages.
- `disk` keeps the prefix cache across a sleep or a restart.
"""
