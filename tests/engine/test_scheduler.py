"""The scheduler and the prefix cache on a simulated device, whose KV cache and state spell out their prefix."""

import copy
import random

import pytest

from jinfer.engine.request import Request, is_last
from jinfer.engine.scheduler import MIN_PREFILL_TOKENS, STALL_SECONDS, ScheduledTokens, Scheduler
from jinfer.engine.sequence import Sequence
from jinfer.engine.stats import Counters
from jinfer.executor.outputs import SampledTokens
from jinfer.kv_cache.allocator import CacheAllocator, HostSwap
from jinfer.kv_cache.prefix_cache import PrefixCache
from jinfer.options.sampling import Sampling

PAGE = 4


class Memory(dict):
    def __init__(self, row_bytes):
        self.row_bytes = row_bytes

    def read(self, index):
        return copy.copy(self[index])

    def write(self, index, row):
        self[index] = copy.copy(row)

    def to_host(self, row):
        return row


class Machine:
    """Drives a scheduler as `EngineCore.step` does, with a simulated executor."""

    def __init__(self, slots=2, pages=100, budget=8, snapshots=None, swap=0, lag=0):
        self.slots = slots
        self.pages = pages
        self.budget = budget
        self.snapshots = snapshots
        self.lag = lag
        self.keys = Memory(2)
        self.states = Memory(3)
        self.swap = HostSwap(swap)
        allocator = None
        if snapshots is not None:
            allocator = CacheAllocator(range(slots, slots + snapshots), self.states, self.swap)
        self.cache = PrefixCache(PAGE, CacheAllocator(range(pages), self.keys, self.swap), allocator)
        self.scheduler = Scheduler(slots, budget, self.cache, end_ids=(), counters=Counters())
        self.drafts = lambda: (0, 0)  # how many, and how many of them are right
        self.inflight = []
        self.open = set()
        self.token_buffers = {}
        self.computed = 0

    def add(self, prompt, reply=1, snapshot_positions=(), owner="", images=(), **sampling):
        request = Request(tuple(prompt), Sampling(max_tokens=reply, **sampling), owner=owner, images=tuple(images))
        length = len(prompt)
        sequence = Sequence(request, print, list(prompt), length + reply, set(snapshot_positions), logits_sent=length)
        self.open.add(sequence)
        self.scheduler.add(sequence)
        return sequence

    def blocked(self):
        return ()

    def step(self):
        while sequence := self.scheduler.next_to_release():
            if self.inflight:
                self.read_batch()
            else:
                self.scheduler.release(sequence)
        for sequence in self.scheduler.admit():
            self.token_buffers[sequence] = list(sequence.tokens)
        work = self.scheduler.schedule(self.blocked())
        assert sum(end - start for _, start, end in work) <= self.budget
        if work:
            self.dispatch(work)
        while len(self.inflight) > (self.lag if work else 0):
            self.read_batch()
        for sequence in self.scheduler.take_finished():
            self.open.remove(sequence)
        return work

    def dispatch(self, work):
        is_decoding = all(chunk.sequence.is_decoding for chunk in work)
        sampled = {}
        for index, (sequence, start, end) in enumerate(work):
            drafted, right = self.drafts()
            drafted = min(drafted, sequence.max_length - 1 - end)
            if not (is_decoding and drafted > 0 and self.scheduler.reserve(sequence, drafted)):
                drafted = 0
            accepted = min(right, drafted)
            work[index] = ScheduledTokens(sequence, start, end + drafted)
            samples = end == sequence.length
            tokens = self.token_buffers[sequence]
            if sequence.unread:
                end = len(tokens)
                start = end - 1
            if samples:
                for _ in range(accepted + 1):
                    tokens.append(sum(tokens) % 2)
                sampled[sequence] = SampledTokens([(token, None) for token in tokens[end:]], drafted, accepted)
            self.run(sequence, tokens[: end + accepted] + ["wrong"] * (drafted - accepted), start, end + accepted)
        self.scheduler.advance(work)
        for chunk in filter(self.scheduler.should_publish, work):
            self.scheduler.publish(chunk)
        self.inflight.append((work, sampled))

    def run(self, sequence, tokens, start, kept):
        page_ids = sequence.page_table.page_ids
        if self.snapshots is not None:
            assert start == 0 or self.states[sequence.slot] == tokens[:start]
            self.states[sequence.slot] = tokens[:kept]
        for at in range(start, len(tokens)):
            self.keys.setdefault(page_ids[at // PAGE], {})[at % PAGE] = tokens[: at + 1]
        assert all(self.keys[page_ids[at // PAGE]][at % PAGE] == tokens[: at + 1] for at in range(len(tokens)))
        self.computed += kept - start

    def read_batch(self):
        for sequence, event in self.scheduler.update(*self.inflight.pop(0)):
            if is_last(event):
                self.scheduler.release(sequence)

    def finish(self):
        for _ in range(20_000):
            if not self.step() and not self.open:
                break
        assert not self.scheduler.running and not self.scheduler.waiting
        self.audit()

    def audit(self):
        """When idle, each row is free or belongs to one item in the tree, which can be evicted."""
        pages = []
        nodes = [self.cache.root]
        for node in nodes:
            pages += node.children
            nodes += node.children
        snapshots = [snapshot for node in nodes for snapshot in node.snapshots.values()]
        assert not any(page.ref_count for page in pages)
        assert sorted(self.scheduler.free_slots) == list(range(self.slots))
        allocators = [(self.cache.pages, pages, range(self.pages))]
        if self.snapshots is not None:
            allocators.append((self.cache.snapshots, snapshots, range(self.slots, self.slots + self.snapshots)))
        for allocator, items, rows in allocators:
            assert set(allocator.evictable) == {item for item in items if item.index is not None}
            assert sorted(allocator.free_list + [item.index for item in allocator.evictable]) == list(rows)
        assert set(self.swap.evictable) == {item for item in pages + snapshots if item.index is None}
        swapped_bytes = sum(item.allocator.storage.row_bytes for item in self.swap.evictable)
        assert self.swap.used == swapped_bytes <= self.swap.budget


@pytest.mark.parametrize("seed", range(300))
def test_random_arrivals_prefixes_cancellations_preemptions_and_evictions(seed):
    rng = random.Random(seed)
    pages = rng.randint(2, 14)
    snapshots = rng.choice([None, 0, 1, 5])
    swap = rng.choice([0, 2, 9, 60])
    machine = Machine(rng.randint(1, 4), pages, rng.choice([1, 3, 16]), snapshots, swap, lag=seed % 2)
    machine.drafts = lambda: (rng.randint(0, 6) if seed % 3 else 0, rng.randint(0, 6))
    everyone = []
    while len(everyone) < 30:
        if rng.random() < 0.2:
            known = rng.choice(everyone).tokens if everyone else []
            prompt = known[: rng.choice([len(known), rng.randint(0, len(known))])] + rng.choices(
                [0, 1], k=rng.randint(1, 9)
            )
            prompt = prompt[: pages * PAGE - 1]
            snapshot_positions = [rng.randint(1, len(prompt)) for _ in range(2)]
            reply = rng.randint(1, min(12, pages * PAGE - len(prompt)))
            everyone.append(machine.add(prompt, reply, snapshot_positions, cache_prompt=rng.random() < 0.9))
        if everyone and rng.random() < 0.05:
            rng.choice(everyone[-4:]).cancelled = True
        machine.step()
    machine.finish()
    for sequence in everyone:
        reply = len(sequence.tokens) - len(sequence.request.prompt)
        assert sequence.cancelled or reply == sequence.request.sampling.max_tokens


def test_decoding_goes_on_beside_a_long_prefill():
    machine = Machine()
    long = machine.add([0] * 100)
    short = machine.add([1], 5)
    assert machine.step() == [(short, 0, 1), (long, 0, 7)]
    assert machine.step() == [(short, 1, 2), (long, 7, 14)]


def test_prefill_takes_a_bounded_time_beside_decoding_and_the_whole_step_alone():
    machine = Machine(pages=2000, budget=300)
    long = machine.add([0] * 5000)
    step = machine.step()
    assert step == [(long, 0, 300)]
    machine.add([1], 99)
    for stalls, share in [(3, 100), (100, MIN_PREFILL_TOKENS), (1 / 9, 299)]:
        machine.scheduler.record_time(step, stalls * STALL_SECONDS, is_decoding=False)
        assert [end - start for _, start, end in machine.step()] == [1, share]


def test_a_short_prompt_does_not_wait_for_a_long_one_nor_for_its_twin():
    machine = Machine(slots=3)
    long = machine.add([0] * 100)
    machine.step()
    twin = machine.add([0] * 100)
    short = machine.add([0, 0] + [1] * 12)
    for _ in range(3):
        machine.step()
    assert len(short.tokens) == 15 and long.computed == 20 and twin.slot < 0


def test_the_cancelled_leave_a_queue_that_does_not_move():
    machine = Machine(slots=1)
    machine.add([0], 99)
    for _ in range(20):
        machine.step()
        machine.add([1]).cancelled = True
    assert len(machine.scheduler.waiting) == 1


@pytest.mark.parametrize(("snapshots", "times"), [(None, 1), (4, 2)])
def test_prompts_that_arrive_together_share_their_start(snapshots, times):
    machine = Machine(slots=4, snapshots=snapshots)
    for tail in range(2, 6):
        machine.add([1] * 50 + [tail] * 3)
    machine.finish()
    assert machine.computed == times * 50 + 4 * 3


@pytest.mark.parametrize(("swap", "cached"), [(0, 0), (100, 30)])
def test_an_evicted_prompt_comes_back_from_the_host(swap, cached):
    machine = Machine(pages=10, snapshots=1, swap=swap)
    for prompt in ([1] * 30, [2] * 39, [1] * 33):
        sequence = machine.add(prompt)
        machine.finish()
    assert sequence.cached == cached
