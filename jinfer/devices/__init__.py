"""Finds, chooses and starts devices."""
