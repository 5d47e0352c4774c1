"""Turns the results of a device's tests into a verdict."""

from collections.abc import Mapping
from typing import NamedTuple

from jinfer.backends.isolation import Result

GOOD = "good"


class WrongDataError(Exception):
    """A device returned wrong data. Any other failure may be the software's."""


class Verdict(NamedTuple):
    word: str
    reason: str

    def __str__(self) -> str:
        return f"{self.word}: {self.reason}"


def describe(result: Result) -> str:
    if "error" in result:
        return f"FAILED: {result['error']}"
    return f"skipped: {result['skipped']}" if "skipped" in result else f"passed: {result['summary']}"


def judge(results: Mapping[str, Result]) -> Verdict:
    """Returns a device's verdict. Only "kernels" runs jinfer's own kernels, so if that alone fails, they are blamed."""
    failed = [test for test, result in results.items() if "error" in result]
    of_device = [test for test in failed if test != "kernels"]
    wrong = [test for test in of_device if results[test].get("wrong")]
    skipped = [result["skipped"] for result in results.values() if "skipped" in result]
    if wrong:
        return Verdict("bad", f"wrong data in {_named(wrong)}, where none of jinfer's kernels run")
    if of_device:
        return Verdict("suspect", f"{_named(of_device)} did not finish; the driver, JAX or the hardware is at fault")
    if skipped:
        return Verdict("untested", skipped[0])
    if failed:
        return Verdict("software", "only jinfer's kernels failed, which is probably a bug; please report it")
    cautions = [result["caution"] for result in results.values() if result.get("caution")]
    return Verdict(GOOD, ", but ".join(["no fault was found", *cautions]))


def _named(tests: list[str]) -> str:
    noun = "tests" if len(tests) > 1 else "test"
    return f"the {noun} of {' and '.join(tests)}"
