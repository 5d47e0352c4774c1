"""A machine with NVIDIA cards that are not there. No driver is asked anything, and JAX starts on no device."""

from collections.abc import Sequence

from jinfer.options.devices import NO_CHOICE, DeviceOptions
from jinfer.placement.cards import Card
from jinfer.placement.choice import choose_cards
from jinfer.placement.devices import Device, Machine, free_host_bytes
from jinfer.placement.names import HOST
from pallas_kernels.target import Target

CONTEXT_BYTES = 768 << 20  # allowed for what the driver and CUDA's context keep of a card


def assumed_machine(sizes: Sequence[int], options: DeviceOptions = NO_CHOICE, host_bytes: int | None = None) -> Machine:
    """The host is this one."""
    room = free_host_bytes() if host_bytes is None else host_bytes
    devices = {
        (card := Card("CUDA", number)): Device(
            card.name, False, max(0, size - CONTEXT_BYTES), room, Target(), "assumed"
        )
        for number, size in enumerate(sizes)
    }
    chosen = tuple(devices.pop(card) for card in choose_cards(options, list(devices))[0])
    return Machine(chosen, Device(HOST, True, room, room), tuple(devices.values()))
