import random

import pytest

from jinfer.engine.request import Request
from jinfer.engine.scheduler import Scheduler, Sequence
from jinfer.options import Sampling

PAGE = 4


def sequence_of(prompt, reply=1):
    return Sequence(Request((0,) * prompt, Sampling(max_tokens=reply)), print, [0] * prompt)


@pytest.mark.parametrize("seed", range(60))
def test_random_arrivals_and_cancellations_all_end_and_leak_nothing(seed):
    rng = random.Random(seed)
    slots, pages, budget = rng.randint(1, 5), rng.randint(2, 12), rng.choice([1, 3, 16])
    scheduler, memory = Scheduler(slots, pages, PAGE, budget), {}
    prompts = [rng.randint(1, pages * PAGE - 1) for _ in range(25)]
    arriving = [sequence_of(prompt, rng.randint(1, pages * PAGE - prompt)) for prompt in prompts]
    everyone = list(arriving)

    for _ in range(20_000):
        if arriving and rng.random() < 0.3:
            scheduler.add(arriving.pop())
        if rng.random() < 0.02:
            rng.choice(everyone).cancelled = True
        step = scheduler.next_step()
        if not step:
            assert not scheduler.running and not scheduler.waiting
            if not arriving:
                break
        assert sum(end - start for _, start, end in step) <= budget
        assert len({sequence.slot for sequence in scheduler.running}) == len(scheduler.running) <= slots
        for sequence, start, end in step:
            assert not sequence.cancelled
            places = [(sequence.pages[position // PAGE], position % PAGE) for position in range(end)]
            memory.update({places[position]: (sequence, position) for position in range(start, end)})
            assert [memory[place] for place in places] == [(sequence, position) for position in range(end)]
            if end == len(sequence.tokens):
                sequence.tokens.append(0)
                if len(sequence.tokens) == len(sequence.request.prompt) + sequence.request.sampling.max_tokens:
                    scheduler.release(sequence)

    for sequence in everyone:
        reply = len(sequence.tokens) - len(sequence.request.prompt)
        assert sequence.cancelled or reply == sequence.request.sampling.max_tokens
    assert sorted(scheduler.free_pages.take(len(scheduler.free_pages))) == list(range(pages))
    assert sorted(scheduler.free_slots) == list(range(slots))


def test_decoding_goes_on_beside_a_long_prefill():
    scheduler, long, short = Scheduler(2, 100, PAGE, 8), sequence_of(100), sequence_of(1)
    scheduler.add(long)
    scheduler.add(short)
    assert scheduler.next_step() == [(short, 0, 1), (long, 0, 7)]
    short.tokens.append(0)
    assert scheduler.next_step() == [(short, 1, 2), (long, 7, 14)]
