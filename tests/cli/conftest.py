import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def program():
    return Path(sys.executable).with_name("jinfer")


@pytest.fixture(scope="session")
def jinfer_command(program):
    """Runs the installed command, and gives its status, standard output and standard error."""

    def run(*arguments, input=b""):
        done = subprocess.run([program, *map(str, arguments)], input=input, capture_output=True, timeout=600)
        return done.returncode, done.stdout.decode(), done.stderr.decode()

    return run
