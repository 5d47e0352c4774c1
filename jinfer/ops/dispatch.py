"""Sends each op to the back end of its batch."""

import functools
from collections.abc import Callable
from typing import Generic, ParamSpec, TypeVar

import jax

from jinfer.ops.batch import Batch, BatchRows

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class Op(Generic[Parameters, Result]):
    """Calls the back end's method of the same name, in a named scope that profiles show."""

    def __init__(self, reference: Callable[Parameters, Result]) -> None:
        self.reference = reference
        functools.update_wrapper(self, reference)

    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        name = self.reference.__name__
        batch = next(each for each in (*args, *kwargs.values()) if isinstance(each, Batch | BatchRows))
        with jax.named_scope(name):
            return getattr(batch.backend, name)(*args, **kwargs)


def op(reference: Callable[Parameters, Result]) -> Op[Parameters, Result]:
    """Declares an op. The function takes a `Batch` or `BatchRows`, and its body is the plain-JAX reference."""
    return Op(reference)
