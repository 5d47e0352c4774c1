"""Bookkeeping of pages and recurrent state, and the prefix cache over them."""
