"""All that --device could name. A card that its driver lists is not started for this."""

from collections.abc import Iterator

import jax
import psutil

from jinfer.placement import runtime
from jinfer.placement.cards import Card, find_cards, unused_bytes
from jinfer.placement.devices import free_host_bytes
from jinfer.placement.names import HOST


def describe_devices() -> Iterator[str]:
    cards = find_cards()
    runtime.start([], with_accelerators=not cards)
    yield from map(_describe, cards or runtime.accelerators())
    if (count := len(jax.local_devices(backend="cpu"))) > 1:
        yield from (f"CPU{number}: a virtual device, which shares the processors and memory" for number in range(count))
    yield f"{HOST}: this machine's processors{_memory(psutil.virtual_memory().total, free_host_bytes())}"


def _describe(card: Card) -> str:
    place, obstacle = f", PCI {card.address}" if card.address else "", runtime.obstacle(card)
    memory = _memory(card.total_bytes, unused_bytes(card)) if card.total_bytes else ""
    return f"{card.name}: {card.model}{place}{memory}" + (f"; cannot be used: {obstacle}" if obstacle else "")


def _memory(total: int, free: int | None) -> str:
    return f" ({total >> 20} MiB)" if free is None else f" ({total >> 20} MiB, {free >> 20} MiB free)"
