"""Continuous batching: the engine's thread, the scheduler, and the step that joins the scheduler to the executor."""
