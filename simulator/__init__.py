"""A simulated NVIDIA GPU, on which JAX's CUDA plugin and jinfer run unchanged.

docs/contributing/simulator.md describes it.
"""


class SimulatorError(Exception):
    """A failure that is reported in one line."""
