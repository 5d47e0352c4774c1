"""How fast data moves, in a device's memory and between it and the host. What was moved is checked."""

import functools
import time
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from jinfer.doctor.verdicts import WrongDataError

T = TypeVar("T")
_ROUNDS = 4  # of which the fastest counts
_PASSES = 8  # in a round, so that waiting for the device is a small part of it


def check_memory(device: Any, size: int) -> str:
    sent, times = _random(size), []
    words = jax.device_put(sent.copy(), device)

    def passes(words: jax.Array) -> jax.Array:
        for _ in range(_PASSES):
            words = increment(words)
        return words.block_until_ready()

    for _ in range(_ROUNDS):
        words, seconds = _timed(passes, words)
        times.append(seconds)
    _compare(download(words), sent + _ROUNDS * _PASSES, "after being read and written at full speed")
    return f"{2 * _PASSES * size / min(times) / 1e9:.1f} GB/s, reading and writing"


def check_transfers(device: Any, size: int) -> str:
    times = []
    for _ in range(_ROUNDS):
        sent = _random(size)  # new, so that what the last round has left cannot pass
        words, there = _timed(upload, sent, device)
        received, back = _timed(download, words)
        _compare(received, sent, "after a trip from the host and back")
        times.append((there, back))
    there, back = size / np.min(times, axis=0) / 1e9
    return f"{there:.1f} GB/s from the host and {back:.1f} GB/s to it"


@functools.partial(jax.jit, donate_argnums=0)
def increment(words: jax.Array) -> jax.Array:
    return words + 1


def upload(words: np.ndarray, device: Any) -> jax.Array:
    """A virtual device would take the host's memory as it is."""
    return jax.device_put(words.copy() if device.platform == "cpu" else words, device).block_until_ready()


def download(words: jax.Array) -> np.ndarray:
    return np.array(words) if next(iter(words.devices())).platform == "cpu" else np.asarray(words)


def _random(size: int) -> np.ndarray:
    return np.random.default_rng().integers(1 << 32, size=size // 4, dtype=np.uint32)


def _timed(function: Callable[..., T], *arguments: Any) -> tuple[T, float]:
    start = time.perf_counter()
    return function(*arguments), time.perf_counter() - start


def _compare(found: np.ndarray, wanted: np.ndarray, when: str) -> None:
    if len(wrong := np.flatnonzero(found != wanted)):
        raise WrongDataError(f"{len(wrong):,} of {found.size:,} words are wrong {when}, from byte {4 * wrong[0]:,} on")
