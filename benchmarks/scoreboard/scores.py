"""What a row finds, and the latest findings on this machine."""

import dataclasses
import json
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from statistics import median

from benchmarks.machine import processor
from jinfer.backends.registry import choose_backend
from jinfer.hub.files import replacing
from jinfer.options.model import cache_folder


@dataclasses.dataclass(frozen=True)
class Score:
    test: str
    subject: str
    ours: str
    theirs: str
    target: str
    is_met: bool | None  # None if there is no target
    note: str = ""
    ratios: Sequence[float] = ()  # of speeds, one for each round
    least_ratio: float | None = None


def race(
    test: str,
    subject: str,
    ours: Sequence[float],
    theirs: Sequence[float],
    least: float | None,
    note: str = "",
    otherwise: tuple[str, bool] | None = None,
) -> Score:
    """Of the rounds' speeds. `otherwise` is a second way to meet the target, and whether that holds."""
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    target, is_met = ("", None) if least is None else (f"{least:g}", median(ratios) >= least)
    if otherwise:
        target = f"{target}, or {otherwise[0]}"
        is_met = is_met or otherwise[1]
    return Score(test, subject, f"{median(ours):.1f}", f"{median(theirs):.1f}", target, is_met, note, ratios, least)


class Board:
    """Rows may be run one by one. Their figures are kept together as long as the conditions are the same."""

    def __init__(self, threads: int, rounds: int) -> None:
        self.conditions = (
            f"{processor()} with the `{choose_backend(threads).name}` kernels, {threads} threads, "
            f"JAX {version('jax')}, `llama-cpp-python` {version('llama-cpp-python')}, "
            f"and the median of {rounds} rounds."
        )
        self._path = cache_folder() / "benchmarks" / "scoreboard.json"
        self._kept = json.loads(self._path.read_text()) if self._path.exists() else {}

    def keep(self, row: str, scores: Iterable[Score]) -> None:
        self._kept.setdefault(self.conditions, {})[row] = [dataclasses.asdict(score) for score in scores]
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(self._path) as temporary:
            temporary.write_text(json.dumps(self._kept))

    def latest(self, rows: Iterable[str]) -> list[Score]:
        return [Score(**fields) for row in rows for fields in self._kept.get(self.conditions, {}).get(row, [])]
