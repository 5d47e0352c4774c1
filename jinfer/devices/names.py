"""Looks up a device by what users call it: a name such as CUDA0, in any case, or a PCI address."""

import re
from collections.abc import Sequence
from typing import Protocol, TypeVar

from jinfer.errors import RequestError

HOST = "CPU"
_ADDRESS = re.compile(r"(?:([0-9a-f]{1,8}):)?([0-9a-f]{1,2}):([0-9a-f]{1,2})(?:\.([0-7]))?")


class Named(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def address(self) -> str: ...


Found = TypeVar("Found", bound=Named)


def is_host(name: str) -> bool:
    """Tells whether a name means the host. That includes llama.cpp's kinds of host buffer, which -ot takes."""
    return name.lower() in ("cpu", "none", "cpu_mapped", "cpu_repack", "cuda_host", "rocm_host")


def look_up(name: str, devices: Sequence[Found]) -> Found:
    found = [device for device in devices if device.name.lower() == name.lower() or _is_at(device.address, name)]
    if len(found) == 1:
        return found[0]
    known = ", ".join(f"{d.name} at {d.address}" if d.address else d.name for d in found or devices)
    if found:
        raise RequestError(f"{name} could be any of {known}; give the address with its domain")
    known = f"the devices are {known} and {HOST}" if known else f"the only device is {HOST}"
    if name.lower().startswith("vulkan"):
        raise RequestError(
            f"{name}: jinfer does not use Vulkan; name NVIDIA's GPUs CUDA0, CUDA1, ... and AMD's ROCm0, ROCm1, ..., "
            f"or give their PCI addresses, since Vulkan may count in another order. Here {known}"
        )
    raise RequestError(f"there is no device {name}; {known}")


def _is_at(address: str, text: str) -> bool:
    """Tells whether `text` names this PCI address. It may leave out the domain and the function."""
    ours = _ADDRESS.fullmatch(address)
    theirs = _ADDRESS.fullmatch(text.lower())
    if not ours or not theirs:
        return False
    pairs = zip(ours.groups("0"), theirs.groups(), strict=True)
    return all(given is None or int(own, 16) == int(given, 16) for own, given in pairs)
