"""Renders a conversation into a prompt with a Jinja chat template."""
