"""The n-gram drafter (prompt lookup): it proposes what followed an earlier copy of the newest tokens.

Its prediction is checked against every token of a reply, drafted or not, so it learns at no cost how far a match of
each length can be trusted in this sequence.
"""

import bisect
import itertools

from jinfer.executor.inputs import SequenceView
from jinfer.executor.speculative.acceptance import AcceptanceRate
from jinfer.executor.speculative.drafter import Drafter, DraftProposal
from jinfer.executor.speculative.ngrams import NgramIndex
from jinfer.options.drafts import DraftOptions

_NGRAM_SIZES = (2, 4, 12)
_MAX_NGRAM_SIZE = 16
# By the least length of a match: the probability that it goes on, before anything is known of the sequence.
_PRIORS = {1: 0.1, 2: 0.25, 3: 0.4, 4: 0.5, 6: 0.65, 9: 0.8, 16: 0.9, 32: 0.97}
_MATCH_LENGTHS = list(_PRIORS)
_MIN_PROBABILITY = 0.05  # no row is so cheap that a less likely token is worth it


class NgramDrafter(Drafter):
    def __init__(self, options: DraftOptions, rows: int) -> None:
        self._min_match = _NGRAM_SIZES[0]
        self._sizes: tuple[int, ...] = _NGRAM_SIZES
        if options.spec_ngram_size_n:
            self._min_match = options.spec_ngram_size_n
            self._sizes = (min(options.spec_ngram_size_n, _MAX_NGRAM_SIZE),)
        self._min_hits = options.spec_ngram_min_hits
        self._max_length = rows - 1
        if options.spec_ngram_size_m is not None:
            self._max_length = min(options.spec_ngram_size_m, rows - 1)
        self._min_length = max(1, min(options.spec_ngram_n_min, self._max_length))
        self._matches: dict[int, _Match] = {}  # by slot

    def start(self, sequence: SequenceView) -> None:
        self._matches.pop(sequence.slot, None)

    def propose(self, sequence: SequenceView) -> DraftProposal | None:
        match = self._matches.get(sequence.slot)
        if match is None:
            index = NgramIndex(self._sizes, self._min_hits)
            match = _Match(sequence.tokens, index, long_enough=max(self._min_match, _MATCH_LENGTHS[-1]))
            self._matches[sequence.slot] = match
        match.update()
        if match.length < self._min_match:
            return None
        probabilities = []
        survival = 1.0
        for length in range(match.length, match.length + self._max_length):
            probability = match.acceptance_at(length).probability
            survival *= probability
            if survival < _MIN_PROBABILITY:
                break
            probabilities.append(probability)
        if not probabilities:
            return None
        # A copy that runs into the end of the sequence repeats itself.
        source = itertools.cycle(sequence.tokens[match.source : match.source + len(probabilities)])
        tokens = list(itertools.islice(source, len(probabilities)))
        return DraftProposal(self, probabilities, self._min_length, tokens)


class _Match:
    """A sequence's best match: the `length` tokens before `source` equal its last ones.

    Once a match is `long_enough`, no longer one is looked for.
    """

    def __init__(self, tokens: list[int], index: NgramIndex, long_enough: int) -> None:
        self.source = 0
        self.length = 0
        self._tokens = tokens
        self._index = index
        self._long_enough = long_enough
        self._seen = len(tokens)
        self._acceptance = [AcceptanceRate(prior, weight=6, window=100) for prior in _PRIORS.values()]

    def acceptance_at(self, length: int) -> AcceptanceRate:
        return self._acceptance[bisect.bisect(_MATCH_LENGTHS, length) - 1]

    def update(self) -> None:
        """Follows the match over the sequence's new tokens, and looks for a longer one."""
        if self.source:
            for token in self._tokens[self._seen :]:
                self._follow(token)
        self._seen = len(self._tokens)
        if self.length < self._long_enough:
            for source in self._index.find(self._tokens):
                if source == self.source:
                    continue
                length = self._length_at(source)
                if length > self.length:
                    self.source = source
                    self.length = length

    def _follow(self, token: int) -> None:
        """Moves the source on, past a wrong prediction too, since an edit often replaces one token with another."""
        is_right = token == self._tokens[self.source]
        if self.length:
            self.acceptance_at(self.length).observe(hits=is_right, misses=not is_right)
        self.source += 1
        self.length = self.length + 1 if is_right else 0

    def _length_at(self, source: int) -> int:
        limit = min(source, self._long_enough)
        for back in range(limit):
            if self._tokens[source - 1 - back] != self._tokens[-1 - back]:
                return back
        return limit
