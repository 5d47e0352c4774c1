"""Projector files: a vision tower, and the layers that bring its results to the language model's width."""

from jinfer.models.vision.projector import Projector, read_projector

__all__ = ["Projector", "read_projector"]
