"""Reads images, and preprocesses them into the tiles that a vision encoder takes."""
