"""What the engine asks of a drafter."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import jax

from jinfer.cache.prefix import Lease
from jinfer.ops.batch import Chunk, Overlay
from jinfer.ops.tape import UNREAD, Tape
from jinfer.pictures.geometry import Geometry
from jinfer.placement.batches import Batches
from jinfer.placement.site import Site
from jinfer.placement.storage import DeviceStorage
from jinfer.speculation.odds import Odds

_HOPE = 0.75  # that a model's draft is right, until its record says otherwise
_FADING = 0.995  # of that record with each token, so that a drafter that has been given up gets another try


class Text(Protocol):
    """A running sequence. The device may have drawn more than the `tokens` that the host has read."""

    tokens: list[int]
    slot: int
    lease: Lease
    computed: int
    geometry: Geometry


def known(text: Text, tokens: Sequence[int], start: int, tentative: bool = False) -> Chunk:
    offsets = text.geometry.offsets(start, start + len(tokens))
    return Chunk(tokens, start, text.lease.places, text.slot, tentative, offsets)


def unread(text: Text, count: int, depth: int, tentative: bool = False) -> Chunk:
    """So many tokens of the tape, from `depth` after the cursor on."""
    return Chunk([UNREAD] * count, depth, text.lease.places, text.slot, tentative, text.geometry.shift)


class Pass(NamedTuple):
    """What a step's run through a model leaves."""

    batches: Batches
    hidden: jax.Array  # [T, D], beside the head
    taps: dict[int, tuple[jax.Array, Site]]  # as in `Trace`, and where each lies
    saved: dict[int, list[jax.Array]]
    overlay: Overlay | None  # on the host, if the step had pictures


class Offer(NamedTuple):
    """The longest draft that a drafter would make. A model's tokens are drawn only once a length has been chosen."""

    drafter: "Drafter"
    chances: Sequence[float]  # of each token, if those before it are right
    least: int = 1  # a shorter draft is not wanted
    tokens: Sequence[int] = ()
    is_fixed: bool = False  # the user has set its length

    @property
    def promise(self) -> float:
        return 1 if self.is_fixed else self.chances[0]


class Drafter(ABC):
    needs_tokens = True  # it cannot draft while the host has a step to read

    @abstractmethod
    def start(self, text: Text) -> None:
        """The text has been given its slot, with the cache's pages and states of `text.computed` tokens."""

    @abstractmethod
    def offer(self, text: Text) -> Offer | None: ...


class Lengths(NamedTuple):
    """Of a model's drafts."""

    least: int
    most: int
    is_fixed: bool


class ModelDrafter(Drafter):
    """It gives logits, from which the request's own sampler draws. Its memory lies in the target's pages and slots."""

    pools: list[DeviceStorage]
    states: list[DeviceStorage]

    def __init__(self, slots: int, lengths: Lengths) -> None:
        self._lengths = lengths
        self._odds, self._read = [Odds(_HOPE, weight=2, memory=20) for _ in range(slots)], [0] * slots

    def start(self, text: Text) -> None:
        self._odds[text.slot].fade(0.5)  # the slot's last text is often the same conversation
        self._read[text.slot] = len(text.tokens)

    def offer(self, text: Text) -> Offer:
        odds, (least, most, is_fixed) = self._odds[text.slot], self._lengths
        odds.fade(_FADING ** (len(text.tokens) - self._read[text.slot]))
        self._read[text.slot] = len(text.tokens)
        return Offer(self, [odds.chance] * most, least, is_fixed=is_fixed)

    def review(self, text: Text, drafted: int, accepted: int) -> None:
        self._odds[text.slot].observe(accepted, accepted < drafted)

    @abstractmethod
    def begin(self, texts: Sequence[Text], lengths: Sequence[int], tape: Tape) -> None:
        """Starts on a draft for each text. The longest come first."""

    @abstractmethod
    def logits(self, texts: Sequence[Text], depth: int, tape: Tape) -> jax.Array:
        """[slots, vocabulary], for those of `begin`'s texts that go on. Their `depth` drafts so far are on the tape."""

    def follow(self, run: Pass, tape: Tape) -> None:
        """The target has made this pass, and the verifier has moved the tape's cursors."""

    def catch_up(self, text: Text, length: int) -> None:
        """The text's first `length` tokens are about to be cached, so its memory of them must be whole."""
