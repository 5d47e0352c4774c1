"""A request inside the engine."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

from jinfer.engine.dry import DryBreakers
from jinfer.engine.request import Event, Request
from jinfer.kv_cache.prefix import PageTable
from jinfer.kv_cache.scopes import scoped
from jinfer.multimodal.mrope import MropePositions


@dataclass(eq=False)
class Sequence:
    """Other threads may only set `cancelled`."""

    request: Request
    deliver: Callable[[Event], object]
    tokens: list[int]  # those that the host has accepted
    limit: int  # it ends when it has so many
    marks: set[int] = field(default_factory=set)  # positions at which recurrent state is worth keeping
    turn_boundaries: list[int] = field(default_factory=list)  # those of them that the next turn needs, in order
    breakers: DryBreakers | None = None  # with DRY
    geometry: MropePositions = field(default_factory=MropePositions)
    id: int = field(default_factory=itertools.count().__next__)
    computed: int = 0  # tokens that have been given to the device, less the drafts that are known to be wrong
    unread: int = 0  # the most tokens that the device may be drawing
    drafted: int = 0
    accepted: int = 0  # of those
    reported: int = 0  # prompt tokens whose logits have been sent, or are not wanted
    cached: int | None = None  # prompt tokens that the cache had at the start
    page_table: PageTable = field(default_factory=PageTable)
    slot: int = -1
    started: float | None = None
    is_blocked: bool = False  # its next step has an image that is not yet encoded
    cancelled: bool = False

    def __post_init__(self) -> None:
        self._keys = list(self.tokens)
        for placed in self.request.images:
            self._keys[placed.start : placed.end] = [~int.from_bytes(placed.view.digest)] * placed.view.grid.tokens
        self._keys[:1] = scoped(self._keys[:1], self.request.owner, self.request.sampling.cache_salt)

    @property
    def keys(self) -> list[int]:
        """The tokens as the prefix cache knows them: an image's rows go by its content, and the first by the scope."""
        self._keys += self.tokens[len(self._keys) :]
        return self._keys

    @property
    def length(self) -> int:
        """The tokens to compute. The unread ones count, unless they may be the last."""
        known = len(self.tokens)
        return known + self.unread if known + self.unread < self.limit else known

    @property
    def is_replying(self) -> bool:
        """Whether all that is left to compute is the last drawn token."""
        return self.pending <= 1 and len(self.tokens) + self.unread > len(self.request.prompt)

    @property
    def pending(self) -> int:
        return self.length - self.computed

    @property
    def shares(self) -> bool:
        return self.request.sampling.cache_prompt

    @property
    def is_steered(self) -> bool:
        """Whether the host must see each token before the next is drawn."""
        return self.request.grammar is not None or self.breakers is not None
