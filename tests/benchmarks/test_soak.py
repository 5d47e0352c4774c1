"""The soak's verdicts can fail."""

import pytest

from benchmarks.soak import PRIVATE, Level, faults_in, growth


def grown(levels):
    return [name for name, _, _, has_grown in growth(levels) if has_grown]


def test_a_leak_is_told_from_caches_that_fill():
    assert grown([Level(400 + 10 * min(n, 9), 380, 40 + n % 2, 25) for n in range(40)]) == []
    assert grown([Level(400 + n, 380 + n, 40, 25) for n in range(40)]) == ["mib_awake", "mib_asleep"]
    assert grown([Level(400, 380, 40 + n // 2, 25 + n // 4) for n in range(40)]) == ["threads", "files"]


@pytest.mark.parametrize("line", ["request status=503", "request status=INTERNAL", "Traceback (most", PRIVATE])
def test_a_fault_in_the_log(line):
    sound = "asleep\nrequest status=400 error=invalid_request_error\nrequest status=499 total_ms=503\n"
    assert list(faults_in(sound + line)) == [f"in the log: {line}"]
