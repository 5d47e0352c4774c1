"""Lookups among a node's children: their results, and that their work does not follow the number of prompts."""

import random
import sys

import pytest

from jinfer.kv_cache.prefix_cache import PrefixMap
from tests.kv_cache.support import Server


@pytest.mark.parametrize("seed", range(5))
def test_each_lookup_agrees_with_a_scan(seed):
    rng = random.Random(seed)
    children = PrefixMap()
    held = {}
    for _ in range(300):
        tokens = tuple(rng.choices([-1, 0, 1], k=rng.randint(1, 5)))
        shared = {item: max(n for n in range(len(own) + 1) if own[:n] == tokens[:n]) for item, own in held.items()}
        best, length = children.longest_match(tokens)
        assert length == max(shared.values(), default=0) == shared.get(best, 0)
        assert set(children.prefixes_of(tokens)) == {
            item for item in held if shared[item] == len(held[item]) < len(tokens)
        }
        left_out = children.starting_with(tokens) if rng.random() < 0.5 else None
        longer = {item for item in held if shared[item] == len(tokens)} - {left_out}
        assert children.starting_with(tokens, left_out) in (longer or {None})
        item = object()
        held[item] = tokens
        children.add(tokens, item)
        if rng.random() < 0.7:
            item = rng.choice(list(held))
            children.remove(held.pop(item), item)


@pytest.mark.usefixtures("quick")
@pytest.mark.parametrize("snapshots", [None, 600], ids=["dense", "recurrent"])
def test_a_prompt_runs_no_more_code_after_500_with_the_same_start(tmp_path, snapshots):
    server = Server(tmp_path, rows=500, pages=2000, snapshots=snapshots)

    def ask(numbers):
        for number in numbers:
            server.add([1] * 8 + [10 + number] * 6)
            while server.step():
                pass

    def lines_for(numbers):
        count = 0

        def trace(*_):
            nonlocal count
            count += 1
            return trace

        server.save()
        earlier = sys.gettrace()
        sys.settrace(trace)
        try:
            ask(numbers)
        finally:
            sys.settrace(earlier)
        return count

    ask(range(20))
    early = lines_for(range(20, 40))
    ask(range(40, 500))
    assert lines_for(range(500, 520)) <= 1.05 * early
