"""Copies arrays to a device, through host memory where the direct link between two GPUs is broken."""

from typing import Any

import jax
import numpy as np

_broken: set[frozenset[Any]] = set()  # Pairs of JAX's devices.


def avoid_link(first: Any, second: Any) -> None:
    """Sends all later copies between two devices through host memory, in both directions."""
    _broken.add(frozenset([first, second]))


def put(tree: Any, sharding: Any) -> Any:
    """Does what `jax.device_put` does. A copy that avoids a broken link waits until its array is ready."""
    if _broken:
        tree = jax.tree.map(lambda leaf: np.asarray(leaf) if _crosses_broken_link(leaf, sharding) else leaf, tree)
    return jax.device_put(tree, sharding)


def _crosses_broken_link(leaf: Any, sharding: Any) -> bool:
    sources = leaf.devices() if isinstance(leaf, jax.Array) else ()
    return any(frozenset([source, target]) in _broken for source in sources for target in sharding.device_set)
