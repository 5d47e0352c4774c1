"""The check at first use, as a task that keeps out of the way of those that are timed."""

import dataclasses

from benchmarks.gpu import sharing
from benchmarks.gpu.lists import AS_TURING
from jinfer.backends.isolation import Result, serve
from jinfer.backends.pallas.catalogue import Kernel
from jinfer.backends.registry import choose_backend
from jinfer.backends.trials import compare


def task(name: str) -> Result:
    """A name that ends in " as Turing" asks for that architecture's instructions, which later ones have too."""
    backend = choose_backend()
    if name.endswith(AS_TURING):
        backend = dataclasses.replace(backend, target=dataclasses.replace(backend.target, capability=75))
    with sharing.shared():
        return compare(Kernel.named(name.removesuffix(AS_TURING)), backend)


if __name__ == "__main__":
    serve(task)
