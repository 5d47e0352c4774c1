"""Loads the library of CPU kernels, and calls its handlers through `jax.ffi`. `backend.py` maps the ops to them."""

import ctypes
import faulthandler
import functools
import itertools
from collections.abc import Callable
from importlib import resources
from typing import Any, NamedTuple

import jax
import numpy as np

from jinfer.errors import JinferError

LIBRARY = str(resources.files(__name__) / "libkernels.so")

# The C++ types of binding.h. A buffer of `void` may have any type, and an absent one gets this.
_ELEMENTS = {"float": "f4", "Half": "f2", "int32_t": "i4", "uint32_t": "u4", "uint8_t": "u1", "void": "u1"}
_ATTRIBUTES: dict[str, Callable[[Any], Any]] = {
    "bool": bool,
    "int32_t": np.int32,
    "float": np.float32,
    "Ints": lambda values: np.array(values, np.int32),
}


class _Parameter(NamedTuple):
    name: str
    kind: str  # In, Out or InOut; one of those and List; or an attribute's type
    element: str  # of a single buffer


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(LIBRARY)
    except OSError as error:
        raise JinferError(f"the CPU kernels do not load; install jinfer with pip, which builds them: {error}") from None
    library.jinfer_level_name.restype = ctypes.c_char_p
    library.jinfer_kernel_name.restype = ctypes.c_char_p
    library.jinfer_kernel_signature.restype = ctypes.c_char_p
    library.jinfer_handler.restype = ctypes.c_void_p
    library.jinfer_finished_calls.restype = ctypes.c_uint64
    if faulthandler.is_enabled():  # as in every command; otherwise only an unhandled bus error is reported
        library.jinfer_report_crashes()
    for index, name in enumerate(_names(library.jinfer_kernel_name)):
        jax.ffi.register_ffi_target(f"jinfer_{name}", jax.ffi.pycapsule(library.jinfer_handler(index)), platform="cpu")
    return library


@functools.cache
def levels() -> tuple[str, ...]:
    """Lists the instruction sets that this processor has kernels for, fastest first."""
    return _names(_library().jinfer_level_name)


def _names(name_at: Callable[[int], bytes]) -> tuple[str, ...]:
    return tuple(name.decode() for name in itertools.takewhile(bool, map(name_at, itertools.count())))


def has_format(type_id: int) -> bool:
    return bool(_library().jinfer_has_format(type_id))


def free_scratch() -> None:
    """Frees the memory that the kernels keep from one call to the next."""
    if _is_loaded():
        _library().jinfer_free_scratch()


def finished_calls() -> int:
    """Counts this process's kernel calls, which tells a slow step from one that hangs."""
    return int(_library().jinfer_finished_calls()) if _is_loaded() else 0


def _is_loaded() -> bool:
    return _library.cache_info().currsize > 0


def call(kernel: str, level: str, threads: int, /, **arguments: Any) -> dict[str, Any]:
    """Calls a handler with the arguments that its C++ signature names, and returns its outputs by name.

    An `In` or an `InOut` takes an array, and an `Out` takes a `jax.ShapeDtypeStruct`. Any of them may be None.
    """
    parameters = _signature(kernel)
    names = [parameter.name for parameter in parameters]
    if set(arguments) != set(names):
        raise TypeError(f"the CPU kernel {kernel} takes {', '.join(names)}, not {', '.join(arguments)}")
    attributes = {"level": np.int32(levels().index(level)), "threads": np.int32(threads)}
    inputs: list[Any] = []
    outputs: list[Any] = []
    updated: dict[int, Any] = {}  # the arrays that change in place, by their place among the outputs
    for name, kind, element in parameters:
        value = arguments[name]
        if kind in _ATTRIBUTES:
            attributes[name] = _ATTRIBUTES[kind](value)
            continue
        buffers = value if kind.endswith("List") else [value]
        for buffer in buffers:
            if kind.startswith("InOut") and buffer is not None:
                updated[len(outputs)] = buffer
            if buffer is None:
                buffer = np.zeros(0, _ELEMENTS[element])
            if "Out" in kind:
                outputs.append(jax.ShapeDtypeStruct(buffer.shape, buffer.dtype))
            else:
                inputs.append(buffer)
    aliases = dict(enumerate(updated, start=len(inputs)))
    function = jax.ffi.ffi_call(f"jinfer_{kernel}", outputs, vmap_method="sequential", input_output_aliases=aliases)
    results = iter(function(*inputs, *updated.values(), **attributes))

    named: dict[str, Any] = {}
    for name, kind, _ in parameters:
        if kind.endswith("OutList"):
            named[name] = list(results)
        elif kind.endswith("Out"):
            result = next(results)
            named[name] = None if arguments[name] is None else result
    return named


@functools.cache
def _signature(kernel: str) -> list[_Parameter]:
    index = _names(_library().jinfer_kernel_name).index(kernel)
    parameters = []
    for declaration in _library().jinfer_kernel_signature(index).decode().split(","):
        type, name = declaration.split()
        kind, _, element = type.removesuffix(">").partition("<")
        parameters.append(_Parameter(name, kind, element or "float"))
    return parameters
