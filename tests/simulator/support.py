"""Runs commands and functions on simulated GPUs, each in a process of its own."""

import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
SCRIPT = ROOT / "scripts/gpu-sim"
SECONDS = 1800


class Simulator:
    def __init__(self, cache):
        # The tests' own XLA_FLAGS are for an older JAX on the CPU.
        self.environment = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}
        self.environment["JINFER_CACHE"] = str(cache)

    def run(self, *arguments, folder=None, **variables):
        """Runs `scripts/gpu-sim ARGUMENTS` to its end."""
        command = [SCRIPT, *map(str, arguments)]
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, cwd=folder, env=self.environment | variables, **options) as process:
            try:
                output, errors = process.communicate(timeout=SECONDS)
            finally:
                process.terminate()  # which is passed on, as a kill would not be
        return subprocess.CompletedProcess(command, process.returncode, output, errors)

    def attempt(self, gpus, function, *arguments, flags=(), **keywords):
        """Calls a module's function on simulated GPUs. Returns the finished process and any result."""
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder) / "call"
            file.write_bytes(pickle.dumps((function, arguments, keywords)))
            done = self.run(*flags, "--python", gpus, "-m", __name__, file)
            return done, pickle.loads(file.read_bytes()) if done.returncode == 0 else None

    def call(self, gpus, function, *arguments, **keywords):
        done, result = self.attempt(gpus, function, *arguments, **keywords)
        assert done.returncode == 0, done.stderr[-4000:]
        return result


def _serve(file):
    function, arguments, keywords = pickle.loads(file.read_bytes())
    file.write_bytes(pickle.dumps(function(*arguments, **keywords)))


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
