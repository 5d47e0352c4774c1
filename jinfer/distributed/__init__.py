"""Runs one model on several hosts. Host 0, the leader, serves requests, and the followers repeat its device calls."""
