"""The native CPU kernels: loading them, and calling one through `jax.ffi`."""

import ctypes
import faulthandler
import functools
import itertools
from collections.abc import Callable, Sequence
from importlib import resources
from typing import Any

import jax
import numpy as np

from jinfer.errors import JinferError

LIBRARY = str(resources.files(__name__) / "libkernels.so")


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(LIBRARY)
    except OSError as error:
        raise JinferError(f"the CPU kernels do not load; install jinfer with pip, which builds them: {error}") from None
    library.jinfer_level_name.restype = library.jinfer_kernel_name.restype = ctypes.c_char_p
    library.jinfer_handler.restype = ctypes.c_void_p
    library.jinfer_finished_calls.restype = ctypes.c_uint64
    if faulthandler.is_enabled():  # as in every command; otherwise only an unhandled bus error is reported
        library.jinfer_report_crashes()
    for index, name in enumerate(_names(library.jinfer_kernel_name)):
        jax.ffi.register_ffi_target(f"jinfer_{name}", jax.ffi.pycapsule(library.jinfer_handler(index)), platform="cpu")
    return library


@functools.cache
def levels() -> tuple[str, ...]:
    """The instruction sets that this processor has kernels for, fastest first."""
    return _names(_library().jinfer_level_name)


def _names(name_at: Callable[[int], bytes]) -> tuple[str, ...]:
    return tuple(name.decode() for name in itertools.takewhile(bool, map(name_at, itertools.count())))


def has_format(type_id: int) -> bool:
    return bool(_library().jinfer_has_format(type_id))


def free_scratch() -> None:
    """The memory that the kernels keep from one call to the next."""
    if library := _if_loaded():
        library.jinfer_free_scratch()


def finished_calls() -> int:
    """Of kernels, in this process. It tells a slow step from one that hangs."""
    return int(library.jinfer_finished_calls()) if (library := _if_loaded()) else 0


def _if_loaded() -> ctypes.CDLL | None:
    return _library() if _library.cache_info().currsize else None


def call(
    kernel: str,
    level: str,
    threads: int,
    inputs: Sequence[jax.Array | None],
    outputs: Sequence[jax.ShapeDtypeStruct],
    *,
    integers: Sequence[int] = (),
    reals: Sequence[float] = (),
    updated: int = 0,
) -> Sequence[Any]:
    """Calls a handler of ffi.cc. The first `updated` inputs change in place, and come back before the outputs."""
    buffers = [np.zeros(0, np.float32) if buffer is None else buffer for buffer in inputs]
    results = [*(jax.ShapeDtypeStruct(buffer.shape, buffer.dtype) for buffer in buffers[:updated]), *outputs]
    aliases = {index: index for index in range(updated) if inputs[index] is not None}
    function = jax.ffi.ffi_call(f"jinfer_{kernel}", results, vmap_method="sequential", input_output_aliases=aliases)
    numbers = np.array([levels().index(level), threads, *integers], np.int64)
    arrays = function(*buffers, integers=numbers, reals=np.array(reals, np.float32))
    return [None if index < updated and inputs[index] is None else array for index, array in enumerate(arrays)]
