"""The kernels that this processor can run, as test parameters. The quick tests take only the fastest."""

import pytest

from jinfer.ops import cpu

FASTEST, *_others = cpu.levels()
NATIVE = [FASTEST, *(pytest.param(level, marks=pytest.mark.slow) for level in _others)]
ALL = [*NATIVE, pytest.param("reference", marks=pytest.mark.slow)]
