import os
import subprocess
from pathlib import Path

import pytest

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def folder_from(variable, holding):
    if not os.environ.get(variable):
        pytest.skip(f"{variable} does not name a folder with {holding}")
    return Path(os.environ[variable])


@pytest.fixture(scope="session")
def shared_data():
    return folder_from("JINFER_TEST_DATA", "public tokenizer cases and chat templates")


@pytest.fixture(scope="session")
def llama_cpp():
    """Runs one of llama.cpp's programs and gives its standard output."""
    folder = folder_from("JINFER_LLAMA_CPP", "llama.cpp's programs")

    def run(program, *args):
        command = [folder / program, *map(str, args)]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=600)
        assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
        return done.stdout.decode(errors="replace")

    return run


@pytest.fixture(scope="session")
def smollm():
    """Gives the path of a real model in the named type."""
    from jinfer.hub.resolve import resolve

    return lambda type: resolve(hf_repo=f"{SMOLLM}:{type}")
