"""The memory planner. It decides what each device holds, and how large the caches are, before anything is allocated."""
