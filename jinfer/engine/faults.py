"""Why the engine has failed, and on which devices."""

import errno
from collections.abc import Callable, Iterable

import jax
import numpy as np

from jinfer.engine.runner import Trail
from jinfer.placement.site import Site

DOCTOR = "`jinfer doctor` tests the hardware"


class NotFiniteError(Exception):
    """A step has given values that are not finite. They come before any sampler, so no option can be their cause."""


def cause_of(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}".removesuffix(": ")


def is_shortage(error: BaseException) -> bool:
    if isinstance(error, jax.errors.JaxRuntimeError | ValueError):  # which JAX raises depends on the call
        return "RESOURCE_EXHAUSTED" in str(error) or "out of memory" in str(error).lower()
    return isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM)


def suspects(trails: Iterable[Trail], is_sound: Callable[[jax.Array, int], bool]) -> list[Site]:
    """Where the oldest step that went wrong may have begun to. A fault spreads to the stages after it, so a site whose
    last result is sound is cleared, and one that comes only after the first bad result is a victim."""
    for trail in trails:
        ends = {site: index for index, site in enumerate(trail.sites)}
        for site in sorted(ends, key=ends.__getitem__):
            result = trail.results.get(site)
            if result is None or (isinstance(result, jax.Array) and not is_sound(result, trail.rows)):
                return [each for each in dict.fromkeys(trail.sites[: ends[site] + 1]) if ends[each] >= ends[site]]
    return []


def has_arrived(result: jax.Array, _: int) -> bool:
    """It does not wait."""
    try:
        return bool(result.is_ready())
    except jax.errors.JaxRuntimeError:
        return False


def has_no_error(result: jax.Array, _: int) -> bool:
    """It does not wait either, since a device may hang on one that has failed."""
    try:
        if result.is_ready():
            result.block_until_ready()
    except (jax.errors.JaxRuntimeError, ValueError):
        return False
    return True


def is_finite(result: jax.Array, rows: int) -> bool:
    return has_no_error(result, rows) and bool(np.isfinite(np.asarray(result)[:rows]).all())
