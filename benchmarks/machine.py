"""The machine that the benchmarks run on."""

import platform
import re
import sys
from pathlib import Path

JINFER = Path(sys.executable).with_name("jinfer")


def processor() -> str:
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return name[1] if name else platform.machine()
