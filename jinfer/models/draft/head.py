"""What the executor asks of a draft head, which is a drafter that reads the target model's hidden states."""

from collections.abc import Sequence
from typing import Any, Protocol

import jax

from jinfer.models.decoder import ModelCache
from jinfer.ops.batch import Batch, ImageEmbeddings

EXCLUDED = -1e30  # the logit of a token that a drafter cannot propose; the sampler refuses one that is not finite


class DraftHead(Protocol):
    """A pytree of weights with pure methods. Its KV caches use the target's page tables, and its states its slots.

    `start_draft` and `draft_step` may write pages at their spans' positions, and never write states.
    """

    def extend(
        self, cache: ModelCache, taps: Sequence[jax.Array], batch: Batch, images: ImageEmbeddings | None = None
    ) -> ModelCache:
        """Adds to the cache the rows that the target has accepted. `taps` are its residuals [T, D] at `DraftFile.taps`.

        Spans may be empty, and unused rows may lie between them. A head that embeds the tokens takes the `images` too.
        """

    def start_draft(self, cache: ModelCache, batch: Batch) -> tuple[Any, ModelCache]:
        """Starts a draft. Each span is the last sampled token, then a row for each draft, whose token means nothing.

        It gives the draft's state, a pytree that only `draft_step` reads.
        """

    def draft_step(
        self, cache: ModelCache, state: Any, batch: Batch, depth: jax.Array
    ) -> tuple[jax.Array, Any, ModelCache]:
        """Gives the logits [S, V] of draft token number `depth`, from 0 on, and the draft's next state.

        Row and span i hold the newest token of `start_draft`'s sequence i: the sampled one, or the draft before.
        """
