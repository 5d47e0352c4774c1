"""Runs an agent's program, with or without a terminal."""

import os
import select
import subprocess
import termios
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

TIMEOUT_SECONDS = 150
_FIRST_SCREEN_BYTES = 4000
_PAUSE_SECONDS = 3  # without output, after which the program is taken to await a key
_SAVING_SECONDS = 5  # for the program to store the last reply


def run_to_end(command: Sequence[str], variables: Mapping[str, str], folder: Path, log: Path) -> list[str]:
    """Runs a program until it ends, and lists what went wrong."""
    with log.open("ab") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        try:
            done = subprocess.run(command, env=variables, cwd=folder, timeout=TIMEOUT_SECONDS, **streams)
        except subprocess.TimeoutExpired:
            return ["the program did not end"]
    return [f"the program ended with status {done.returncode}"] if done.returncode else []


def run_in_terminal(
    command: Sequence[str],
    variables: Mapping[str, str],
    folder: Path,
    log: Path,
    keys: Sequence[str],
    is_done: Callable[[], bool],
) -> list[str]:
    """Runs an interactive program, types `keys` into it, waits until `is_done`, and lists what went wrong."""
    screen, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (40, 120))
    streams = {"stdin": terminal, "stdout": terminal, "stderr": terminal}
    process = subprocess.Popen(command, env={**variables, "TERM": "xterm"}, cwd=folder, **streams)
    deadline = time.monotonic() + TIMEOUT_SECONDS
    untyped = list(keys)
    shown = 0
    with log.open("ab", buffering=0) as output:
        while time.monotonic() < deadline and process.poll() is None:
            if select.select([screen], [], [], _PAUSE_SECONDS)[0]:
                shown += output.write(os.read(screen, 65536))
            elif untyped and shown >= _FIRST_SCREEN_BYTES:
                os.write(screen, untyped.pop(0).encode())
            if is_done():
                deadline = min(deadline, time.monotonic() + _SAVING_SECONDS)
    status = process.poll()
    process.terminate()
    try:
        process.wait(_SAVING_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
    os.close(terminal)
    os.close(screen)
    return [] if status is None else [f"the program ended early, with status {status}"]
