"""The results, as JSON and as Markdown. Both are rewritten after each task, so that a run cut short leaves them."""

import json
import threading
import time
from collections.abc import Iterable
from pathlib import Path

import jax

from jinfer.backends.isolation import Result

# The least share of the GPU's measured bandwidth, or of cuBLAS's rate, that a task should reach.
TARGETS = {"few Q8_0": 0.8, "few Q6_K": 0.8, "few Q4_K": 0.7, "attention f16": 0.7, "synthetic 27B Q6": 0.65}


class Report:
    def __init__(self, folder: Path, kind: str) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._paths = [folder / f"gpu-{kind}-jax-{jax.__version__}.{suffix}" for suffix in ("json", "md")]
        self._sections: dict[str, dict[str, Result]] = {}
        self._lock = threading.Lock()
        self._start = time.monotonic()

    def add(self, section: str, results: Iterable[tuple[str, Result]]) -> dict[str, Result]:
        for name, result in results:
            with self._lock:
                self._sections.setdefault(section, {})[name] = result = self._judged(name, result)
                print(f"{time.monotonic() - self._start:4.0f} s  {name}: {_text(result)}", flush=True)
                self._write()
        return self._sections.get(section, {})

    def close(self) -> int:
        """The exit status. A speed below its target shows in the report, and is no failure."""
        results = [result for section in self._sections.values() for result in section.values()]
        failed, skipped = (sum(key in result for result in results) for key in ("error", "skipped"))
        print(f"{len(results) - failed - skipped} tasks passed, {failed} failed, {skipped} skipped: {self._paths[1]}")
        return int(failed > 0 or not results)

    def _judged(self, name: str, result: Result) -> Result:
        gpu = self._sections.get("GPU", {}).get("gpu", {})
        target = TARGETS.get(name.partition(" in ")[0])
        if "GB/s" in result and gpu:
            result["share"] = result["GB/s"] / gpu["GB/s"]
        if "cuBLAS TFLOPS" in result:
            result["share"] = result["TFLOPS"] / result["cuBLAS TFLOPS"]
            target = None if "=" in name else 0.3 if gpu["capability"] == "9.0" else 0.5
        return result | ({"target": target, "met": result["share"] >= target} if target and "share" in result else {})

    def _write(self) -> None:
        self._paths[0].write_text(json.dumps({"jax": jax.__version__, **self._sections}, indent=1))
        lines = [f"# GPU check, on JAX {jax.__version__}"]
        for section, results in self._sections.items():
            lines += ["", f"## {section}", "", "| Task | Result |", "|---|---|"]
            lines += [f"| {name} | {_text(result).replace('|', '&#124;')} |" for name, result in results.items()]
        self._paths[1].write_text("\n".join(lines) + "\n")


def _text(result: Result) -> str:
    if "error" in result:
        return f"FAILED: {result['error']}"
    return ", ".join(
        f"{key} {value:.4g}" if isinstance(value, float) else f"{key} {value}" for key, value in result.items()
    )
