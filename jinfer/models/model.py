"""A loaded model."""

import logging
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

from jinfer.backends.selection import choose_kernels, describe
from jinfer.errors import RequestError
from jinfer.models.arch.registry import ARCHITECTURES, config_of
from jinfer.models.config import Config, trunk_tensors
from jinfer.models.decoder import Params, cache_shapes, forward
from jinfer.models.draft.head import DraftHead
from jinfer.models.loader import WeightLoader
from jinfer.ops.backend import Backend, choose_backend
from jinfer.ops.batch import Chunk, pack
from jinfer.ops.buffers import reserve
from jinfer.ops.kv_cache import pages_for
from jinfer.options.model import ModelOptions
from jinfer.text.tokenizer import Tokenizer
from jinfer.weights.header import Header
from jinfer.weights.stamps import Stamps

log = logging.getLogger(__name__)

_KV_TYPES = "f32", "f32"


@dataclass(frozen=True, eq=False)
class Model:
    """A model as a pure function: `apply(params, token_ids)`."""

    config: Config
    params: Params = field(repr=False)
    tokenizer: Tokenizer = field(repr=False)
    header: Header = field(repr=False)
    backend: Backend
    fallbacks: list[str]  # the operations that run through the reference
    drafters: tuple[Params | DraftHead, ...] = field(default=(), repr=False)  # the weights of each `DraftFile`
    stamps: Stamps = field(default_factory=lambda: Stamps([]), repr=False)  # an engine watches its files itself

    def apply(self, params: Params, token_ids: Any) -> jax.Array:
        """token_ids [T] -> logits [T, V], with keys and values in F32. It works under `jax.jit` and `jax.vmap`."""
        self.stamps.check_mapped()
        tokens = jnp.asarray(token_ids)
        if tokens.ndim != 1 or not tokens.size or not jnp.issubdtype(tokens.dtype, jnp.integer):
            raise RequestError(f"token ids must be one row of whole numbers, not {tokens.dtype}{list(tokens.shape)}")
        count, pages = len(tokens), pages_for(len(tokens))
        batch = pack([Chunk([0] * count, 0, range(pages))], count, 1, pages, self.backend)
        cache = reserve(cache_shapes(self.config, pages, 1, _KV_TYPES), self.backend)
        trace, _ = forward(params, cache, batch.replace(tokens=tokens.astype(jnp.int32)))
        return params.head(trace.hidden, batch.rows)


def load_model(header: Header, options: ModelOptions) -> Model:
    """To JAX's default device."""
    config, backend = config_of(header), choose_backend(options.threads)
    log.info("%s", describe(header, config, backend))
    backend, fallbacks = choose_kernels([(config, trunk_tensors(header, config))], _KV_TYPES, backend)
    stamps = Stamps([header])
    source = WeightLoader(header, config, backend, options.loading)
    source.finish(params := ARCHITECTURES[config.architecture].load_params(source, options))
    return Model(config, params, Tokenizer(header), header, backend, fallbacks, stamps=stamps)
