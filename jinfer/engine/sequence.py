"""The state of a request inside the engine."""

import enum
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from jinfer.engine.request import Event, FinishReason, PrefillEvent, Request, TokenEvent
from jinfer.executor.dry import DryBreakers
from jinfer.executor.outputs import Logprob
from jinfer.kv_cache.prefix_cache import PageTable
from jinfer.kv_cache.scopes import scoped
from jinfer.multimodal.mrope import MropePositions
from jinfer.multimodal.tiles import PlacedTile
from jinfer.options.sampling import Sampling


class Status(enum.Enum):
    """A preempted or finished sequence keeps its slot and pages until `Scheduler.release` frees them."""

    WAITING = enum.auto()
    RUNNING = enum.auto()
    PREEMPTED = enum.auto()
    FINISHED = enum.auto()


@dataclass(eq=False)
class Sequence:
    """A request and its progress. Only the scheduler writes it, except that any thread may set `cancelled`."""

    request: Request
    deliver: Callable[[Event], object]
    tokens: list[int]  # the prompt, and the sampled tokens that the host has read
    max_length: int  # it finishes when it has so many tokens
    snapshot_positions: set[int] = field(default_factory=set)  # where recurrent state is worth caching
    turn_boundaries: list[int] = field(default_factory=list)  # those positions that the next turn needs, in order
    breakers: DryBreakers | None = None  # only with the DRY sampler
    mrope: MropePositions | None = None  # only with images, in a model that has M-RoPE
    logits_sent: int = 0  # prompt tokens whose logits have been sent, or are not wanted
    id: int = field(default_factory=itertools.count().__next__)
    status: Status = Status.WAITING
    slot: int = -1
    page_table: PageTable = field(default_factory=PageTable)
    computed: int = 0  # tokens that have been dispatched, less the drafts that are known to be rejected
    unread: int = 0  # the most tokens that the batches in flight may add
    cached: int = 0  # prompt tokens that the prefix cache had at the first admission
    drafted: int = 0
    accepted: int = 0  # of the drafted tokens
    preemptions: int = 0
    started: float = 0.0  # the time of the first admission
    cancelled: bool = False

    def __post_init__(self) -> None:
        self._keys = list(self.tokens)
        for placed in self.images:
            self._keys[placed.start : placed.end] = [~int.from_bytes(placed.tile.digest)] * placed.tile.grid.tokens
        if self.request.owner or self.sampling.cache_salt:
            self._keys[:1] = scoped(self._keys[:1], self.request.owner, self.sampling.cache_salt)

    @property
    def sampling(self) -> Sampling:
        return self.request.sampling

    @property
    def images(self) -> tuple[PlacedTile, ...]:
        return self.request.images

    @property
    def keys(self) -> list[int]:
        """The tokens as keys of the prefix cache. An image's tokens hold its hash, and the first holds the scope's."""
        self._keys += self.tokens[len(self._keys) :]
        return self._keys

    @property
    def length(self) -> int:
        """The number of tokens to compute. Unread tokens count, unless they may be the last."""
        known = len(self.tokens)
        return known + self.unread if known + self.unread < self.max_length else known

    @property
    def uncomputed(self) -> int:
        return self.length - self.computed

    @property
    def is_running(self) -> bool:
        return self.status is Status.RUNNING

    @property
    def is_decoding(self) -> bool:
        """Whether all that is left to compute is the last sampled token."""
        return self.length - self.computed <= 1 and len(self.tokens) + self.unread > len(self.request.prompt)

    @property
    def uses_cache(self) -> bool:
        return self.request.sampling.cache_prompt

    @property
    def needs_readback(self) -> bool:
        """Whether the host must read each token before the next is sampled, as a grammar and DRY require."""
        return self.request.grammar is not None or self.breakers is not None

    def prefill_event(self, processed: int) -> PrefillEvent:
        return PrefillEvent(len(self.tokens), self.cached, processed, time.perf_counter() - self.started)

    def token_event(self, token: int | None, logprob: Logprob | None, reason: FinishReason | None) -> TokenEvent:
        seconds = time.perf_counter() - self.started
        return TokenEvent(token, logprob, reason, seconds, self.cached, self.drafted, self.accepted)
