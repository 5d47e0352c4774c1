"""A loaded model."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

from jinfer.errors import RequestError
from jinfer.models.config import Config
from jinfer.models.decoder import Params, forward
from jinfer.models.draft.head import DraftHead
from jinfer.models.layers.base import CacheSize
from jinfer.models.specs import ModelSpec
from jinfer.ops.backend import Backend
from jinfer.ops.batch import Chunk, pack
from jinfer.ops.kv_cache import pages_for
from jinfer.text.tokenizer import Tokenizer
from jinfer.weights.file_watcher import FileWatcher
from jinfer.weights.header import Header

APPLY_KV_TYPES = "f32", "f32"


@dataclass(frozen=True, eq=False)
class Model:
    """A model as a pure function: `apply(params, token_ids)`."""

    config: Config
    spec: ModelSpec = field(repr=False)
    params: Params = field(repr=False)
    tokenizer: Tokenizer = field(repr=False)
    backend: Backend
    fallbacks: list[str]  # the ops that run through the reference
    drafters: tuple[Params | DraftHead, ...] = field(default=(), repr=False)  # the weights of each `DraftFile`
    # An engine watches its files itself, so its model has an empty watcher.
    file_watcher: FileWatcher = field(default_factory=lambda: FileWatcher([]), repr=False)

    @property
    def header(self) -> Header:
        return self.spec.header

    def apply(self, params: Params, token_ids: Any) -> jax.Array:
        """Computes the logits [T, V] of token_ids [T], with a KV cache in F32. It works under `jit` and `vmap`."""
        self.file_watcher.check_mapped()
        tokens = jnp.asarray(token_ids)
        if tokens.ndim != 1 or not tokens.size or not jnp.issubdtype(tokens.dtype, jnp.integer):
            raise RequestError(f"token ids must be one row of whole numbers, not {tokens.dtype}{list(tokens.shape)}")
        count = len(tokens)
        pages = pages_for(count)
        batch = pack([Chunk([0] * count, 0, range(pages))], count, 1, pages, self.backend)
        cache = self.backend.reserve(self.spec.cache_shapes(CacheSize(pages, slots=1, kv_types=APPLY_KV_TYPES)))
        activations, _ = forward(params, cache, batch.replace(tokens=tokens.astype(jnp.int32)))
        return params.head(activations.hidden, batch.rows)
