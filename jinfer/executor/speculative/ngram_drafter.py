"""The n-gram drafter: it copies what followed an earlier copy of the newest tokens.

Its guess is checked against every token of a reply, drafted or not, so it learns at no cost how far a match of each
length can be trusted in this text.
"""

import bisect
import itertools

from jinfer.executor.speculative.acceptance import AcceptanceRate
from jinfer.executor.speculative.drafter import Drafter, DraftProposal, SequenceView
from jinfer.executor.speculative.ngrams import NgramIndex
from jinfer.options.drafts import DraftOptions

_SIZES, _LONGEST_KEY = (2, 4, 12), 16
# By the least length of a match: the chance that it goes on, before anything is known of the text.
_PRIORS = {1: 0.1, 2: 0.25, 3: 0.4, 4: 0.5, 6: 0.65, 9: 0.8, 16: 0.9, 32: 0.97}
_STARTS = list(_PRIORS)
_HOPELESS = 0.05  # no row is so cheap that a token with a lower chance is worth it


class NgramDrafter(Drafter):
    def __init__(self, options: DraftOptions, rows: int) -> None:
        shortest = options.spec_ngram_size_n
        self._shortest, self._sizes = shortest or _SIZES[0], (min(shortest, _LONGEST_KEY),) if shortest else _SIZES
        longest, self._least_copies = options.spec_ngram_size_m, options.spec_ngram_min_hits
        self._most = rows - 1 if longest is None else min(longest, rows - 1)
        self._least = max(1, min(options.spec_ngram_n_min, self._most))
        self._matches: dict[int, _Match] = {}

    def start(self, text: SequenceView) -> None:
        self._matches.pop(text.slot, None)

    def offer(self, text: SequenceView) -> DraftProposal | None:
        if (match := self._matches.get(text.slot)) is None:
            ngrams = NgramIndex(self._sizes, self._least_copies)
            match = self._matches[text.slot] = _Match(text.tokens, ngrams, max(self._shortest, _STARTS[-1]))
        match.update()
        if match.length < self._shortest:
            return None
        chances, survival = [], 1.0
        for length in range(match.length, match.length + self._most):
            chance = match.odds_at(length).chance
            if (survival := survival * chance) < _HOPELESS:
                break
            chances.append(chance)
        # A copy that runs into the end of the text repeats itself.
        source = itertools.cycle(text.tokens[match.source : match.source + len(chances)])
        return (
            DraftProposal(self, chances, self._least, list(itertools.islice(source, len(chances)))) if chances else None
        )


class _Match:
    """The `length` tokens before `source` equal the text's last ones. Lengths past `enough` count as one."""

    def __init__(self, tokens: list[int], ngrams: NgramIndex, enough: int) -> None:
        self._tokens, self._ngrams, self._enough, self._read = tokens, ngrams, enough, len(tokens)
        self._odds = [AcceptanceRate(prior, weight=6, memory=100) for prior in _PRIORS.values()]
        self.source = self.length = 0

    def odds_at(self, length: int) -> AcceptanceRate:
        return self._odds[bisect.bisect(_STARTS, length) - 1]

    def update(self) -> None:
        """The source moves on past a wrong guess too, since an edit often replaces one token with another."""
        for token in self._tokens[self._read :] if self.source else ():
            is_right = token == self._tokens[self.source]
            if self.length:
                self.odds_at(self.length).observe(is_right, not is_right)
            self.source, self.length = self.source + 1, self.length + 1 if is_right else 0
        self._read = len(self._tokens)
        if self.length < self._enough:
            for source in self._ngrams.find(self._tokens):
                if source != self.source and (length := self._length_at(source)) > self.length:
                    self.source, self.length = source, length

    def _length_at(self, source: int) -> int:
        tokens, most = self._tokens, min(source, self._enough)
        return next((back for back in range(most) if tokens[source - 1 - back] != tokens[-1 - back]), most)
