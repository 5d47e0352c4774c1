"""A loaded model."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

from jinfer.errors import RequestError
from jinfer.models.architectures import ARCHITECTURES, config_of
from jinfer.models.config import Config, trunk_tensors
from jinfer.models.decoder import Params, cache_shapes, trunk
from jinfer.models.drafters import DraftFile
from jinfer.models.kernels import choose_kernels
from jinfer.models.reader import Reader
from jinfer.models.source import Source
from jinfer.ops.backend import Backend, choose_backend
from jinfer.ops.batch import Chunk, pack
from jinfer.ops.buffers import reserve
from jinfer.ops.pool import pages_for
from jinfer.options.model import ModelOptions
from jinfer.text.tokenizer import Tokenizer
from jinfer.weights.header import Header

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Model:
    """A model as a pure function: `apply(params, token_ids)`."""

    config: Config
    params: Params = field(repr=False)
    tokenizer: Tokenizer = field(repr=False)
    header: Header = field(repr=False)
    backend: Backend
    prefill_backend: Backend  # with the threads of -tb
    fallbacks: list[str]  # the operations that run through the reference
    skips_padding: bool  # XLA, unlike the kernels, computes every row of its bucket
    drafters: tuple[Params | Reader, ...] = field(repr=False)  # the weights of each `DraftFile`

    def apply(self, params: Params, token_ids: Any) -> jax.Array:
        """token_ids [T] -> logits [T, V], with keys and values in F32. It works under `jax.jit` and `jax.vmap`."""
        tokens = jnp.asarray(token_ids)
        if tokens.ndim != 1 or not tokens.size or not jnp.issubdtype(tokens.dtype, jnp.integer):
            raise RequestError(f"token ids must be one row of whole numbers, not {tokens.dtype}{list(tokens.shape)}")
        count, pages = len(tokens), pages_for(len(tokens))
        batch = pack([Chunk([0] * count, 0, range(pages))], count, 1, pages, self.backend)
        cache = reserve(cache_shapes(self.config, pages, 1, ("f32", "f32")), self.backend)
        trace, _ = trunk(params, cache, batch.replace(tokens=tokens.astype(jnp.int32)))
        return params.head(trace.hidden, batch.rows)


def load_model(
    header: Header, options: ModelOptions, kv_types: tuple[str, str] = ("f32", "f32"), drafts: Sequence[DraftFile] = ()
) -> Model:
    config, backend = config_of(header), choose_backend(options.threads)
    log.info("%s: %s, %s kernels, %d threads", header.path.name, config.architecture, backend.kernels, backend.threads)
    parts = [(config, trunk_tensors(header, config)), *((draft.config, draft.tensors) for draft in drafts)]
    backend, fallbacks, skips_padding = choose_kernels(parts, kv_types, backend)
    source = Source(header, config, backend, options.loading)
    params = ARCHITECTURES[config.architecture].load_params(source, options)
    source.finish(params)

    def load_drafter(draft: DraftFile) -> Params | Reader:
        source = Source(draft.header, draft.config, backend, options.loading, draft.tensors)
        source.finish(weights := draft.load(source, params, options))
        return weights

    return Model(
        config=config,
        params=params,
        tokenizer=Tokenizer(header),
        header=header,
        backend=backend,
        prefill_backend=backend.with_threads(options.threads_batch),
        fallbacks=fallbacks,
        skips_padding=skips_padding,
        drafters=tuple(map(load_drafter, drafts)),
    )
