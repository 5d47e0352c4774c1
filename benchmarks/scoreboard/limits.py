"""What the machine allows, and what a model asks of it."""

import functools
import math
import os
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from jinfer.models.arch.registry import model_spec
from jinfer.models.tensors import tensors_in
from jinfer.weights.header import read_header


class Work(NamedTuple):
    """In a second, for the machine; or in a token, for a model."""

    bytes_read: float
    multiply_adds: float


def of_machine(threads: int) -> Work:
    output = subprocess.check_output([Path(_built().name, "limits"), str(threads)])
    return Work(*map(float, output.split()))


def of_token(path: Path) -> Work:
    """Decoding reads the head too, which a prefill multiplies only once. Experts count as far as they are chosen."""
    spec = model_spec(read_header(path))
    config = spec.config
    head = spec.tensors().head.output.weight
    chosen = config.experts.used / config.experts.count if config.experts else 1
    shares = [
        (tensor, chosen if "_exps." in tensor.name else 1)
        for tensor in tensors_in(spec.tensors().layers)
        if tensor.name.startswith("blk.")
    ]
    return Work(
        head.nbytes + sum(tensor.nbytes * share for tensor, share in shares),
        sum(math.prod(tensor.shard(1).shape) * share for tensor, share in shares),
    )


@functools.cache
def _built() -> tempfile.TemporaryDirectory:
    folder = tempfile.TemporaryDirectory()
    source = Path(__file__).with_suffix(".cc")
    flags = "-O3", "-march=native", "-pthread", "-o", Path(folder.name, "limits")
    subprocess.check_call([os.environ.get("CXX", "c++"), source, *flags])
    return folder
