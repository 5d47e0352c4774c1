"""The interface of a drafter."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import jax

from jinfer.executor.inputs import SequenceView
from jinfer.executor.mesh import DeviceStorage
from jinfer.executor.model_runner import ModelOutput
from jinfer.executor.speculative.acceptance import AcceptanceRate
from jinfer.ops.token_buffer import DeviceTokenBuffer

_PRIOR = 0.75  # the acceptance rate of a model's drafts, until its record says otherwise
_DECAY = 0.995  # of that record with each token, so that a drafter that has been given up gets another try


class DraftProposal(NamedTuple):
    """The longest draft that a drafter would make. A model's tokens are sampled only once a length has been chosen."""

    drafter: "Drafter"
    probabilities: Sequence[float]  # that each token is accepted, if those before it are
    min_length: int = 1  # a shorter draft is not wanted
    tokens: Sequence[int] = ()
    is_fixed: bool = False  # the user has set its length

    @property
    def priority(self) -> float:
        return 1 if self.is_fixed else self.probabilities[0]


class Drafter(ABC):
    """Proposes the tokens that may follow a sequence."""

    needs_tokens = True  # it reads the host's tokens, so it cannot draft for a sequence that has a batch in flight

    @abstractmethod
    def start(self, sequence: SequenceView) -> None:
        """Begins on a sequence that has its slot, and the cached pages and state of `sequence.computed` tokens."""

    @abstractmethod
    def propose(self, sequence: SequenceView) -> DraftProposal | None: ...

    def record_acceptance(self, sequence: SequenceView, drafted: int, accepted: int) -> None:  # noqa: B027
        """Learns how many tokens of a draft were accepted."""


class DraftLengths(NamedTuple):
    """The bounds on the length of a model's drafts."""

    min: int
    max: int
    is_fixed: bool


class ModelDrafter(Drafter):
    """A drafter that computes logits, from which the request's own sampler takes the draft tokens.

    Its KV cache and state use the target's page tables and slots.
    """

    kv_caches: list[DeviceStorage]
    states: list[DeviceStorage]

    def __init__(self, slots: int, lengths: DraftLengths) -> None:
        self._lengths = lengths
        self._acceptance = [AcceptanceRate(_PRIOR, weight=2, window=20) for _ in range(slots)]
        self._seen = [0] * slots  # each sequence's length at its last proposal

    def start(self, sequence: SequenceView) -> None:
        self._acceptance[sequence.slot].decay(0.5)  # the slot's last sequence is often the same conversation
        self._seen[sequence.slot] = len(sequence.tokens)

    def propose(self, sequence: SequenceView) -> DraftProposal:
        acceptance = self._acceptance[sequence.slot]
        acceptance.decay(_DECAY ** (len(sequence.tokens) - self._seen[sequence.slot]))
        self._seen[sequence.slot] = len(sequence.tokens)
        probabilities = [acceptance.probability] * self._lengths.max
        return DraftProposal(self, probabilities, self._lengths.min, is_fixed=self._lengths.is_fixed)

    def record_acceptance(self, sequence: SequenceView, drafted: int, accepted: int) -> None:
        self._acceptance[sequence.slot].observe(hits=accepted, misses=int(accepted < drafted))

    @abstractmethod
    def start_draft(
        self, sequences: Sequence[SequenceView], lengths: Sequence[int], token_buffer: DeviceTokenBuffer
    ) -> None:
        """Begins a draft for each sequence. The longest come first."""

    @abstractmethod
    def logits(self, sequences: Sequence[SequenceView], depth: int, token_buffer: DeviceTokenBuffer) -> jax.Array:
        """Returns [slots, vocabulary] for the drafts that go on. The token buffer has their `depth` tokens so far."""

    def extend(self, output: ModelOutput, token_buffer: DeviceTokenBuffer) -> None:
        """Takes in a forward pass of the target, after the verifier has moved the token buffer's cursors."""

    def sync(self, sequence: SequenceView, length: int) -> None:
        """Completes its KV cache and state for the sequence's first `length` tokens, which are about to be cached."""
