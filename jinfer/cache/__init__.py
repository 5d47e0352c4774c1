"""Bookkeeping of the KV pool's pages."""
