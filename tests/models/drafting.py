"""Runs a drafter by hand, as the engine would."""

import jax
import numpy as np

from jinfer.devices.devices import find_machine
from jinfer.executor.weights import load_planned
from jinfer.models.decoder import forward
from jinfer.models.draft.drafters import choose_drafters
from jinfer.models.layers.base import CacheSize
from jinfer.ops.batch import Chunk, pack
from jinfer.options.engine import EngineOptions
from jinfer.options.model import ModelOptions
from jinfer.planner.fitting import make_plan
from jinfer.weights.header import read_header

PAGES = 4  # of one sequence
SIZE = CacheSize(2 * PAGES, slots=3, kv_types=("f32", "f32"))


def load(target, draft=None, types=None, **options):
    header = read_header(target)
    drafts = choose_drafters(header, draft and read_header(draft), types)
    sizes = EngineOptions(ctx_size=128, cache_type_k="f32", cache_type_v="f32")
    plan = make_plan(header, find_machine(), sizes, drafters=drafts)
    return load_planned(plan, ModelOptions(threads=1, **options))[0], drafts


_forward = jax.jit(forward, static_argnums=3)
_extend = jax.jit(lambda head, *arguments: head.extend(*arguments))
_start_draft = jax.jit(lambda head, *arguments: head.start_draft(*arguments))
_draft_step = jax.jit(lambda head, *arguments: head.draft_step(*arguments))


class DraftHarness:
    """Runs a draft head beside its target, for sequences 0 and 1. The head's cache starts as rubbish."""

    def __init__(self, target, draft=None, backend=None):
        self.model, (self.file,) = load(target, draft)
        (self.head,) = self.model.drafters
        self.backend = backend or self.model.backend
        shapes = self.file.spec.cache_shapes(SIZE)
        self.cache = jax.tree.map(lambda shape: np.full(shape.shape, 7, shape.dtype), shapes)

    def batch(self, spans, size, backend=None):
        """Packs `spans`, which are (sequence, tokens, first position)."""
        chunks = [Chunk(tokens, at, range(2 * PAGES - 1 - i, -1, -2), 2 - i) for i, tokens, at in spans]
        return pack(chunks, size, 3, PAGES, backend or self.backend, prefill=size > 16)

    def taps(self, tokens):
        """Gives the target's residuals [taps, T, D]."""
        cache = self.model.backend.reserve(self.model.spec.cache_shapes(SIZE))
        batch = self.batch([(0, tokens, 0)], 128, self.model.backend)
        activations, _ = _forward(self.model.params, cache, batch, self.file.taps)
        return np.stack([activations.taps[tap][: len(tokens)] for tap in self.file.taps])

    def extend(self, texts, taps, spans):
        """Extends the head's cache by `spans` of (sequence, first position, rows kept, rows dropped after them)."""
        batch = self.batch([(i, texts[i][at : at + kept + dropped], at) for i, at, kept, dropped in spans], 48)
        rows = np.full((len(self.file.taps), 48, self.model.config.residual_width), np.nan, np.float32)
        for index, (i, at, kept, _) in enumerate(spans):
            first = batch.spans[index, 0]
            batch.spans[index, 1] = kept
            rows[:, first : first + kept] = taps[i][:, at : at + kept]
        self.cache = _extend(self.head, self.cache, list(rows), batch)

    def draft(self, drafts):
        """Gives the logits [drafts, V] of each of the `drafts`, of which the longest comes first.

        Each is (sequence, the last sampled token and all drafts but the last, the sampled token's position).
        """
        spans = [(i, [tokens[0], *[99] * len(tokens)], at) for i, tokens, at in drafts]
        (state, self.cache) = _start_draft(self.head, self.cache, self.batch(spans, 16))
        found = []
        for depth in range(len(drafts[0][1])):
            rows = [(i, [tokens[depth]], at + depth) for i, tokens, at in drafts if depth < len(tokens)]
            logits, state, self.cache = _draft_step(self.head, self.cache, state, self.batch(rows, 3), np.int32(depth))
            found.append(logits)
        return [np.stack(found)[: len(tokens), row] for row, (_, tokens, _) in enumerate(drafts)]
