"""What the engine asks of a drafter that reads the target's hidden states."""

from collections.abc import Sequence
from typing import Any, Protocol

import jax

from jinfer.models.decoder import ModelCache
from jinfer.ops.batch import Batch, ImageEmbeddings

EXCLUDED = -1e30  # the logit of a token that a drafter cannot propose; the sampler refuses one that is not finite


class DraftHead(Protocol):
    """A pytree of weights with pure methods. Its pools use the target's page tables, and its states the target's slots.

    `begin` and `guess` may write pages at their spans' positions, and never write states.
    """

    def extend(
        self, cache: ModelCache, taps: Sequence[jax.Array], batch: Batch, overlay: ImageEmbeddings | None = None
    ) -> ModelCache:
        """Takes in rows that the target has computed and kept. `taps` are its residuals [T, D] at `DraftFile.taps`.

        Spans may be empty, and unused rows may lie between them. One that embeds the tokens takes the `overlay` too.
        """

    def start_draft(self, cache: ModelCache, batch: Batch) -> tuple[Any, ModelCache]:
        """Starts a draft. Each span is the anchor, then a row for each draft, whose token means nothing.

        The result, a thought, is a pytree that only `guess` reads.
        """

    def draft_step(
        self, cache: ModelCache, thought: Any, batch: Batch, depth: jax.Array
    ) -> tuple[jax.Array, Any, ModelCache]:
        """The logits [S, V] of draft number `depth`, from 0 on, and the next thought.

        Row and span i hold the newest token of `begin`'s sequence i: its anchor, or the draft before.
        """
