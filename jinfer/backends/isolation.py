"""Runs named tasks in another process, because a bad kernel may abort it, hang, or spoil its CUDA context."""

import contextlib
import json
import math
import os
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from subprocess import DEVNULL, PIPE, Popen
from typing import IO, Any

Result = dict[str, Any]  # with an "error" if the task failed
_MARK = "result of a task: "


def run_apart(
    module: str, names: Sequence[str], seconds: float, environment: Mapping[str, str], deadline: float = math.inf
) -> Generator[tuple[str, Result], None, None]:
    """Runs tasks in a `module` that calls `serve`, and yields their results.

    A task may take so many `seconds`, and after a failure a new process does the rest.
    The tasks that have not ended when `time.monotonic()` reaches the `deadline` are "skipped".
    """
    left = list(names)
    environment = {**environment, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    while left and time.monotonic() < deadline:
        with _started([sys.executable, "-P", "-m", module, *left], environment) as (child, errors):
            result: Result = {}
            while left and "error" not in result:
                result = _next_result(child, errors, min(seconds, deadline - time.monotonic()))
                if time.monotonic() < deadline:
                    yield left.pop(0), result
    yield from ((name, {"skipped": "for lack of time"}) for name in left)


def environment_for(devices: Sequence[Any]) -> dict[str, str]:
    """Returns the environment for a process that has just these of JAX's devices, and does not preallocate on them."""
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    if devices[0].platform == "cpu":
        return environment | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(len(devices))}
    variable = "HIP_VISIBLE_DEVICES" if "rocm" in devices[0].client.platform_version.lower() else "CUDA_VISIBLE_DEVICES"
    names = [str(device.local_hardware_id) for device in devices]
    if os.environ.get(variable):
        visible = os.environ[variable].split(",")
        names = [visible[device.local_hardware_id] for device in devices]
    for restriction in ("JAX_CUDA_VISIBLE_DEVICES", "JAX_ROCM_VISIBLE_DEVICES"):  # their numbers no longer apply
        environment.pop(restriction, None)
    return environment | {variable: ",".join(names)}


def serve(task: Callable[[str], Result]) -> None:
    """Runs the tasks on the command line for `run_apart`, until one fails."""
    for name in sys.argv[1:]:
        try:
            result = task(name)
        except Exception as error:
            result = {"error": " ".join(traceback.format_exception_only(error)[0].split())[:500]}
        print(f"\n{_MARK}{json.dumps(result)}", flush=True)
        if "error" in result:
            return


@contextlib.contextmanager
def _started(command: list[str], environment: Mapping[str, str]) -> Iterator[tuple[Any, IO[bytes]]]:
    with (
        tempfile.TemporaryFile() as errors,
        Popen(command, stdin=DEVNULL, stdout=PIPE, stderr=errors, env=environment) as child,
    ):
        try:
            yield child, errors
        finally:
            child.kill()


def _next_result(child: Any, errors: IO[bytes], seconds: float) -> Result:
    end = time.monotonic() + seconds
    timer = threading.Timer(seconds, child.kill)
    timer.start()
    try:
        line = next((line for line in child.stdout if line.startswith(_MARK.encode())), None)
    finally:
        timer.cancel()
    if line:
        return json.loads(line[len(_MARK) :])
    if time.monotonic() >= end:
        return {"error": f"it took over {seconds:.0f} s"}
    status = child.wait()
    errors.seek(0)
    last = errors.read().decode(errors="replace").strip().splitlines()[-1:]
    return {"error": ": ".join([f"its process ended with status {status}", *last])}
