"""Turns on JAX's persistent compilation cache while the engine compiles its programs."""

import contextlib
import threading
import warnings
from collections.abc import Iterator

import jax
from jax.experimental.compilation_cache import compilation_cache

from jinfer.devices.runtime import accelerators
from jinfer.options.model import cache_folder

_lock = threading.Lock()


@contextlib.contextmanager
def cached_compilation() -> Iterator[None]:
    """Uses jinfer's cache folder, unless the user has set one. The user's JAX settings are restored afterwards."""
    with _lock, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
        ours = _settings()
        theirs = {name: jax.config.values[name] for name in ours}
        if theirs.get("jax_compilation_cache_dir"):
            yield
            return
        _configure(ours)
        try:
            yield
        finally:
            _configure(theirs)


def _settings() -> dict[str, object]:
    # JAX's key names a client's first GPU, and only NVIDIA's GPUs get a client for each architecture.
    if len({gpu.model for gpu in accelerators() if gpu.family != "CUDA"}) > 1:
        return {"jax_enable_compilation_cache": False}
    folder = str(cache_folder() / "compiled")
    return {"jax_compilation_cache_dir": folder, "jax_persistent_cache_min_compile_time_secs": 0}


def _configure(settings: dict[str, object]) -> None:
    for name, value in settings.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()
