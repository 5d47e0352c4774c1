"""Runs named tasks in another process. A bad kernel may abort it, hang, or spoil its CUDA context."""

import json
import math
import os
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

Result = dict[str, Any]  # with an "error" if the task failed
_MARK = "result of a task: "


def run_apart(
    module: str, names: Sequence[str], seconds: float, environment: Mapping[str, str], deadline: float = math.inf
) -> Iterator[tuple[str, Result]]:
    """`module` calls `serve`. A task may take so many `seconds`, and after a failure a new process does the rest.

    Tasks that `time.monotonic()` reaches the `deadline` before are given up.
    """
    left, environment = list(names), {**environment, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    while left and time.monotonic() < deadline:
        command = [sys.executable, "-P", "-m", module, *left]
        with (
            tempfile.TemporaryFile("w+", errors="replace") as errors,
            subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
                errors="replace",
                env=environment,
            ) as child,
        ):
            try:
                result: Result = {}
                while left and "error" not in result:
                    if (result := _next_result(child, min(seconds, deadline - time.monotonic()))) == {"error": None}:
                        errors.seek(0)
                        last = errors.read().strip().splitlines()[-1:]
                        result = {"error": ": ".join([f"its process ended with status {child.wait()}", *last])}
                    yield left.pop(0), result
            finally:
                child.kill()
    yield from ((name, {"error": "there was no time left for it"}) for name in left)


def serve(task: Callable[[str], Result]) -> None:
    for name in sys.argv[1:]:
        try:
            result = task(name)
        except Exception as error:
            result = {"error": " ".join(traceback.format_exception_only(error)[0].split())[:500]}
        print(f"\n{_MARK}{json.dumps(result)}", flush=True)
        if "error" in result:
            return


def _next_result(child: "subprocess.Popen[str]", seconds: float) -> Result:
    late = threading.Event()
    timer = threading.Timer(seconds, lambda: (late.set(), child.kill()))  # type: ignore[func-returns-value]
    timer.start()
    try:
        line = next((line for line in child.stdout or () if line.startswith(_MARK)), None)
    finally:
        timer.cancel()
    return (
        json.loads(line[len(_MARK) :])
        if line
        else {"error": f"it took over {seconds:.0f} s" if late.is_set() else None}
    )
