"""Images on the simulated device of the scheduler's tests, with an encoder whose rows name themselves."""

import itertools
import random
from types import SimpleNamespace

import numpy as np
import pytest

from jinfer.executor import encoder_cache
from jinfer.multimodal.mrope import MropePositions
from jinfer.multimodal.tiles import Grid, ImageTile
from tests.engine.support import laid_out
from tests.engine.test_scheduler import PAGE, Machine

PAD = 9
MOST = 12
TILES = [
    ImageTile(bytes([i]), Grid(*grid), None) for i, grid in enumerate([(2, 3), (2, 3), (1, 1), (4, 3), (1, 5), (3, 4)])
]


@pytest.mark.parametrize("seed", range(20))
def test_coordinates_do_not_depend_on_chunking(seed):
    rng = random.Random(seed)
    wanted = []
    free = 0
    parts = [*rng.choices([0, 0, *TILES], k=8), 0]
    for part in parts:
        rows, columns = part.grid if isinstance(part, ImageTile) else (1, 1)
        wanted += [[free, free + row, free + column] for row in range(rows) for column in range(columns)]
        free += max(rows, columns)
    mrope = MropePositions(laid_out(parts, PAD)[1])
    assert len(wanted) + mrope.shift == free
    for start, end in (sorted(rng.sample(range(len(wanted) + 1), 2)) for _ in range(30)):
        found = np.zeros(3, int) + np.arange(start, end)[:, None] + mrope.offsets(start, end)
        assert found.tolist() == wanted[start:end]


class VisionMachine(Machine):
    """Its clock ticks once for each piece of encoding, and a tile takes three."""

    def __init__(self, monkeypatch, **sizes):
        super().__init__(**sizes)
        self.encoder_cache = encoder_cache.EncoderCache(self.encode, self.budget, self.slots * (self.budget + 2 * MOST))
        self.ticks = 0
        self.encoded = []
        monkeypatch.setattr(encoder_cache, "time", SimpleNamespace(perf_counter=lambda: self.ticks))

    def encode(self, tile):
        for _ in range(3):
            self.ticks += 1
            yield
        self.encoded.append(tile)
        return [(tile.digest, row) for row in range(tile.grid.tokens)]

    def add(self, parts, reply=1):
        prompt, images = laid_out(parts, PAD)
        return super().add(prompt, reply, images=images)

    def blocked(self):
        return self.encoder_cache.missing(self.scheduler.running)

    def step(self):
        self.encoder_cache.encode(self.scheduler.running, 2)
        return super().step()

    def run(self, sequence, tokens, start, kept):
        """The pages spell out an image's rows, so a hit on another image would show."""
        for first, tile in sequence.request.images:
            for row in range(max(0, min(tile.grid.tokens, start - first))):
                tokens[first + row] = tile.digest, row
        for first, rows in self.encoder_cache.embeddings(sequence, start, len(tokens)):
            tokens[start + first : start + first + len(rows)] = rows
        assert [token for token in tokens if token == PAD] == []
        super().run(sequence, tokens, start, kept)


@pytest.mark.parametrize("seed", range(60))
def test_random_images_with_cancellations_and_preemptions(monkeypatch, seed):
    rng = random.Random(seed)
    everyone = []
    sizes = {"slots": rng.randint(1, 3), "budget": rng.choice([1, 3, 16]), "snapshots": rng.choice([None, 5])}
    machine = VisionMachine(monkeypatch, pages=80 // PAGE, lag=seed % 2, **sizes)
    while len(everyone) < 15:
        if rng.random() < 0.1:
            everyone.append(machine.add(rng.choices([0, *TILES[: rng.choice([2, 6])]], k=rng.randint(1, 6)), reply=5))
        if everyone and rng.random() < 0.02:
            everyone[-1].cancelled = True
        machine.step()
    machine.finish()
    assert all(each.cancelled or len(each.tokens) == each.max_length for each in everyone)
    assert sum(map(len, machine.encoder_cache._embeddings.values())) <= machine.slots * (machine.budget + 2 * MOST)


def test_a_tile_is_encoded_once_and_others_decode_meanwhile(monkeypatch):
    machine = VisionMachine(monkeypatch, slots=3, budget=16)
    text = machine.add([1], 20)
    first = machine.add([0, *TILES[:2], 0])
    second = machine.add([1, 1, TILES[1], 0])
    steps = list(itertools.takewhile(lambda _: first in machine.blocked(), iter(machine.step, None)))
    assert len(steps) >= 3 and all(step[0].sequence is text for step in steps) and first.cached == 0
    machine.finish()
    assert machine.encoded == TILES[:2] and len(second.tokens) == second.max_length
