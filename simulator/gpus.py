"""The GPUs that can be simulated."""

import re
from dataclasses import dataclass, replace

from simulator import SimulatorError

MOST_GPUS = 8


@dataclass(frozen=True)
class GPU:
    capability: int
    memory_mib: int
    multiprocessors: int
    threads_per_multiprocessor: int
    shared_kib_per_block: int
    model: str

    def for_driver(self) -> str:
        """Returns the line that driver/run.cc reads.

        jinfer remembers checked kernels by the GPU's name, so the name must differ from that of any real GPU.
        """
        sizes = f"{self.multiprocessors} {self.threads_per_multiprocessor} {self.shared_kib_per_block << 10}"
        return f"{self.capability} {self.memory_mib << 20} {sizes} Simulated {self.model}"


GPUS = {
    "75": GPU(75, 11264, 68, 1024, 64, "RTX 2080 Ti"),
    "80": GPU(80, 40960, 108, 2048, 163, "A100"),
    "86": GPU(86, 24576, 82, 1536, 99, "RTX 3090"),
    "89": GPU(89, 24576, 128, 1536, 99, "RTX 4090"),
}


def parse_gpus(text: str) -> list[GPU]:
    """Reads a list such as "86,75:4096", in which a number after a colon is the GPU's memory in MiB."""
    gpus = []
    for entry in text.split(","):
        match = re.fullmatch(r"([0-9]+)(?::([1-9][0-9]{0,6}))?", entry)
        if not match or match[1] not in GPUS:
            raise SimulatorError(f"{entry!r} is not a GPU; write one of {', '.join(GPUS)}, with any :MiB after it")
        gpu = GPUS[match[1]]
        if match[2]:
            gpu = replace(gpu, memory_mib=int(match[2]))
        gpus.append(gpu)
    if len(gpus) > MOST_GPUS:
        raise SimulatorError(f"at most {MOST_GPUS} GPUs can be simulated")
    return gpus
