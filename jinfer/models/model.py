"""A loaded model."""

import logging
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

from jinfer.errors import RequestError
from jinfer.models import llama, qwen2, qwen3
from jinfer.models.config import Config, read_config
from jinfer.models.decoder import Params, reserve_cache, trunk
from jinfer.models.layers import head
from jinfer.models.source import Source
from jinfer.ops.backend import Backend, choose_backend
from jinfer.ops.batch import Chunk, pack
from jinfer.ops.pool import pages_for
from jinfer.options import ModelOptions
from jinfer.text.tokenizer import Tokenizer
from jinfer.weights.header import Header

log = logging.getLogger(__name__)

ARCHITECTURES = {"llama": llama.load_params, "qwen2": qwen2.load_params, "qwen3": qwen3.load_params}


@dataclass(frozen=True, eq=False)
class Model:
    """A model as a pure function: `apply(params, token_ids)`."""

    config: Config
    params: Params = field(repr=False)
    tokenizer: Tokenizer = field(repr=False)
    header: Header = field(repr=False)
    backend: Backend

    def apply(self, params: Params, token_ids: Any) -> jax.Array:
        """token_ids [T] -> logits [T, V], with keys and values in F32. It works under `jax.jit` and `jax.vmap`."""
        tokens = jnp.asarray(token_ids)
        if tokens.ndim != 1 or not tokens.size or not jnp.issubdtype(tokens.dtype, jnp.integer):
            raise RequestError(f"token ids must be one row of whole numbers, not {tokens.dtype}{list(tokens.shape)}")
        count, pages = len(tokens), pages_for(len(tokens))
        batch = pack([Chunk([0] * count, 0, range(pages))], count, 1, pages, self.backend)
        cache = reserve_cache(self.config, pages, ("f32", "f32"), self.backend)
        hidden, _ = trunk(params, cache, batch.replace(tokens=tokens.astype(jnp.int32)))
        return head(params.head, batch.rows, hidden)


def load_model(header: Header, options: ModelOptions) -> Model:
    architecture = header.get("general.architecture", str)
    if architecture not in ARCHITECTURES:
        raise header.error(f"unknown architecture {architecture!r:.80}; jinfer knows {', '.join(ARCHITECTURES)}")
    config, backend = read_config(header), choose_backend(options.threads)
    source = Source(header, config, backend)
    params = ARCHITECTURES[architecture](source, options)
    source.finish(params)

    log.info("%s: %s, %s kernels, %d threads", header.path.name, architecture, backend.kernels, backend.threads)
    formats = {tensor.format for tensor in header.tensors.values() if len(tensor.shape) > 1}
    if slow := sorted(format.name for format in formats if not backend.has_kernels(format)):
        log.warning("%s weights run through the plain-JAX reference, which is slow", ", ".join(slow))
    return Model(config, params, Tokenizer(header), header, backend)
