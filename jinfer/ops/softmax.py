"""The online softmax that all references of attention share."""

from typing import NamedTuple

import jax
import jax.numpy as jnp


class OnlineSoftmax(NamedTuple):
    """Attention over the keys seen so far."""

    maximum: jax.Array  # of the scores
    mass: jax.Array  # the sum of the weights
    total: jax.Array  # the sum of the weighted values

    @classmethod
    def start(cls, queries: jax.Array) -> "OnlineSoftmax":
        zeros = jnp.zeros_like(queries[..., :1])
        return cls(zeros - 1e30, zeros, jnp.zeros_like(queries))

    def add(self, scores: jax.Array, values: jax.Array, subscripts: str) -> "OnlineSoftmax":
        """Adds more keys, which are the last axis of `scores`. The `subscripts` multiply weights and values."""
        maximum = jnp.maximum(self.maximum, scores.max(axis=-1, keepdims=True))
        weights = jnp.exp(scores - maximum)
        decay = jnp.exp(self.maximum - maximum)
        added = jnp.einsum(subscripts, weights, values, precision="highest")
        return OnlineSoftmax(
            maximum, self.mass * decay + weights.sum(axis=-1, keepdims=True), self.total * decay + added
        )

    def result(self) -> jax.Array:
        return self.total / self.mass
