import random
from types import SimpleNamespace

import pytest

from jinfer.executor.speculative import ngrams
from jinfer.executor.speculative.ngram_drafter import NgramDrafter
from jinfer.options.drafts import DraftOptions


def proposal_for(tokens, **options):
    return NgramDrafter(DraftOptions().take(options), 64).propose(SimpleNamespace(tokens=list(tokens), slot=0))


def fresh(count, start=100):
    return list(range(start, start + count))


@pytest.mark.parametrize("seed", range(20))
def test_a_proposal_continues_a_true_copy_and_few_copies_are_missed(seed):
    rng = random.Random(seed)
    size = random.Random(seed).choice([None, 1, 3, 20])
    drafter = NgramDrafter(DraftOptions(spec_ngram_size_n=size), 64)
    sequence = SimpleNamespace(tokens=[1], slot=0)
    tokens = sequence.tokens
    found = 0
    missed = 0
    size = size or 2
    while len(tokens) < 1500:
        start = rng.randrange(len(tokens))
        run = tokens[start : start + rng.randint(1, 60)] if rng.random() < 0.5 else rng.choices(range(300), k=5)
        while run:
            count = rng.randint(1, 9)
            tokens += run[:count]
            run = run[count:]
            proposal = drafter.propose(sequence)
            followers = {tokens[i] for i in range(size, len(tokens)) if tokens[i - size : i] == tokens[-size:]}
            assert proposal is None or proposal.tokens[0] in followers
            found = found + bool(proposal)
            missed = missed + bool(followers and not proposal)
    assert missed < found / 3


def test_an_edited_file_is_followed_again_after_the_edit():
    file = fresh(200)
    drafter = NgramDrafter(DraftOptions(), 64)
    sequence = SimpleNamespace(tokens=[*file, 1, 2, *file[:2]], slot=0)
    reply = [*file[2:60], 3, *file[61:120], 4, 5, 6, *file[120:]]
    steps = 0
    while reply:
        proposal = drafter.propose(sequence)
        drafts = proposal.tokens if proposal else []
        right = next((i for i, (a, b) in enumerate(zip(drafts, reply, strict=False)) if a != b), len(drafts))
        sequence.tokens += reply[: right + 1]
        reply = reply[right + 1 :]
        steps = steps + 1
    assert steps < 20


def test_the_longest_match_wins_and_a_loop_goes_on():
    assert proposal_for([1, 2, 3, 4, 50, 9, 3, 4, 60, 1, 2, 3, 4]).tokens[0] == 50
    assert proposal_for([1, 2, 3] * 20, spec_ngram_size_m=8).tokens == [1, 2, 3, 1, 2, 3, 1, 2]


def test_matches_that_keep_failing_are_no_longer_proposed():
    drafter = NgramDrafter(DraftOptions(), 64)
    sequence = SimpleNamespace(tokens=[1, 2, 0], slot=0)
    proposals = []
    for token in fresh(60):
        sequence.tokens += [1, 2]
        proposals.append(drafter.propose(sequence))
        sequence.tokens.append(token)
    assert proposals[0] and not proposals[-1]


def test_llama_servers_flags():
    once = [*fresh(40), 7, *fresh(12)]
    assert proposal_for(once, spec_ngram_map_k4v_size_n=12) and not proposal_for(once, spec_ngram_mod_n_match=13)
    assert proposal_for(once, spec_ngram_simple_size_m=3).tokens == fresh(3, 112)
    assert not proposal_for(once, spec_ngram_size_m=0)
    assert proposal_for(once, spec_ngram_mod_n_min=48).min_length == 48
    assert not proposal_for(once, spec_ngram_map_k_min_hits=2) and proposal_for(once * 2, spec_ngram_map_k_min_hits=2)


def test_the_work_for_a_token_does_not_grow_with_the_history():
    class Counting(list):
        reads = 0

        def __getitem__(self, index):
            found = super().__getitem__(index)
            self.reads += len(found) if isinstance(index, slice) else 1
            return found

    tokens = Counting(random.Random(0).choices(range(50), k=200_000))
    table = ngrams.NgramIndex((2, 4, 12))
    table.find(tokens)
    tokens.reads = 0
    for token in range(100):
        tokens.append(token % 50)
        assert table.find(tokens)
    assert tokens.reads < 100 * 20
