"""Measures the bandwidth of a device's memory, and of transfers to and from the host. The data is checked too."""

import functools
import time
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from jinfer.doctor.verdicts import WrongDataError

T = TypeVar("T")
_ROUNDS = 4  # The fastest one counts.
_PASSES = 8  # A round has so many, so that waiting for the device is a small part of it.


def check_memory(device: Any, size: int) -> str:
    sent = _random(size)
    times = []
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
        sent = _random(size)  # It is new, so that data left by the last round cannot pass.
        words, upload_seconds = _timed(upload, sent, device)
        received, download_seconds = _timed(download, words)
        _compare(received, sent, "after a trip from the host and back")
        times.append((upload_seconds, download_seconds))
    upload_rate, download_rate = size / np.min(times, axis=0) / 1e9
    return f"{upload_rate:.1f} GB/s from the host and {download_rate:.1f} GB/s to it"


@functools.partial(jax.jit, donate_argnums=0)
def increment(words: jax.Array) -> jax.Array:
    return words + 1


def upload(words: np.ndarray, device: Any) -> jax.Array:
    """Copies words to a device. A virtual device would otherwise share the host's buffer."""
    return jax.device_put(words.copy() if device.platform == "cpu" else words, device).block_until_ready()


def download(words: jax.Array) -> np.ndarray:
    return np.array(words) if next(iter(words.devices())).platform == "cpu" else np.asarray(words)


def _random(size: int) -> np.ndarray:
    return np.random.default_rng().integers(1 << 32, size=size // 4, dtype=np.uint32)


def _timed(function: Callable[..., T], *arguments: Any) -> tuple[T, float]:
    start = time.perf_counter()
    result = function(*arguments)
    return result, time.perf_counter() - start


def _compare(found: np.ndarray, expected: np.ndarray, when: str) -> None:
    wrong = np.flatnonzero(found != expected)
    if len(wrong):
        raise WrongDataError(f"{len(wrong):,} of {found.size:,} words are wrong {when}, from byte {4 * wrong[0]:,} on")
