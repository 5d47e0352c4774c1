"""What the engine asks of a drafter."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import jax

from jinfer.executor.batches import MeshBatches
from jinfer.executor.mesh import DeviceMesh
from jinfer.executor.speculative.acceptance import AcceptanceRate
from jinfer.executor.storage import DeviceStorage
from jinfer.kv_cache.prefix import PageTable
from jinfer.multimodal.mrope import MropePositions
from jinfer.ops.batch import Chunk, ImageEmbeddings
from jinfer.ops.token_buffer import UNREAD, DeviceTokenBuffer

_HOPE = 0.75  # that a model's draft is right, until its record says otherwise
_FADING = 0.995  # of that record with each token, so that a drafter that has been given up gets another try


class SequenceView(Protocol):
    """A running sequence. The device may have drawn more than the `tokens` that the host has read."""

    tokens: list[int]
    slot: int
    page_table: PageTable
    computed: int
    geometry: MropePositions


def known(text: SequenceView, tokens: Sequence[int], start: int, tentative: bool = False) -> Chunk:
    offsets = text.geometry.offsets(start, start + len(tokens))
    return Chunk(tokens, start, text.page_table.places, text.slot, tentative, offsets)


def unread(text: SequenceView, count: int, depth: int, tentative: bool = False) -> Chunk:
    """So many tokens of the tape, from `depth` after the cursor on."""
    return Chunk([UNREAD] * count, depth, text.page_table.places, text.slot, tentative, text.geometry.shift)


class ForwardOutput(NamedTuple):
    """What a step's run through a model leaves."""

    batches: MeshBatches
    hidden: jax.Array  # [T, D], beside the head
    taps: dict[int, tuple[jax.Array, DeviceMesh]]  # as in `Activations`, and where each lies
    saved: dict[int, list[jax.Array]]
    overlay: ImageEmbeddings | None  # on the host, if the step had images


class DraftProposal(NamedTuple):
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
    def start(self, text: SequenceView) -> None:
        """The text has been given its slot, with the cache's pages and states of `text.computed` tokens."""

    @abstractmethod
    def offer(self, text: SequenceView) -> DraftProposal | None: ...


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
        self._odds, self._read = [AcceptanceRate(_HOPE, weight=2, memory=20) for _ in range(slots)], [0] * slots

    def start(self, text: SequenceView) -> None:
        self._odds[text.slot].fade(0.5)  # the slot's last text is often the same conversation
        self._read[text.slot] = len(text.tokens)

    def offer(self, text: SequenceView) -> DraftProposal:
        odds, (least, most, is_fixed) = self._odds[text.slot], self._lengths
        odds.fade(_FADING ** (len(text.tokens) - self._read[text.slot]))
        self._read[text.slot] = len(text.tokens)
        return DraftProposal(self, [odds.chance] * most, least, is_fixed=is_fixed)

    def review(self, text: SequenceView, drafted: int, accepted: int) -> None:
        self._odds[text.slot].observe(accepted, accepted < drafted)

    @abstractmethod
    def begin(self, texts: Sequence[SequenceView], lengths: Sequence[int], tape: DeviceTokenBuffer) -> None:
        """Starts on a draft for each text. The longest come first."""

    @abstractmethod
    def logits(self, texts: Sequence[SequenceView], depth: int, tape: DeviceTokenBuffer) -> jax.Array:
        """[slots, vocabulary], for those of `begin`'s texts that go on. Their `depth` drafts so far are on the tape."""

    def follow(self, run: ForwardOutput, tape: DeviceTokenBuffer) -> None:
        """The target has made this pass, and the verifier has moved the tape's cursors."""

    def catch_up(self, text: SequenceView, length: int) -> None:
        """The text's first `length` tokens are about to be cached, so its memory of them must be whole."""
