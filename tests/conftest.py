import functools
import gc
import os
import re
import signal
import subprocess
import time
from pathlib import Path

import jax
import numpy as np
import pytest

import jinfer
from jinfer.hub.convert import convert
from jinfer.hub.resolve import resolve
from tests import tiny, tiny_drafters, tiny_vision

jax.config.update("jax_num_cpu_devices", 4)  # for the tests of several devices; the rest use the first
# These flags halve the time spent compiling, which is most of it. Later JAX lacks the first.
if jax.__version_info__ < (0, 11):
    _FLAGS = "cpu_use_fusion_emitters=false", "cpu_parallel_codegen_split_count=1", "backend_optimization_level=0"
    os.environ.setdefault("XLA_FLAGS", " ".join(f"--xla_{flag}" for flag in _FLAGS))
# A background job starts with this signal ignored, and would pass that on to the programs that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
# These programs print from a thread that they do not wait for, and on a busy machine lose the end of most outputs.
LAST_WORDS = {"llama-completion": rb"\S\s*\n\n\Z", "llama-mtmd-cli": rb"\S\s*\n\n\Z", "llama-perplexity": rb",\n+\Z"}


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """Each engine that closes collects garbage, which would walk all that JAX has cached for the earlier modules."""
    gc.collect()
    gc.freeze()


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
        deadline = time.monotonic() + 120
        while True:
            done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=600)
            assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
            if re.search(LAST_WORDS.get(program, b""), done.stdout):
                return done.stdout.decode(errors="replace")
            assert time.monotonic() < deadline, f"{program} keeps ending with {done.stdout[-80:]!r}"

    return run


@pytest.fixture(scope="session")
def llama_cpp_logits(tmp_path_factory):
    """Gives llama.cpp's logits of a file, for each of some tokens."""
    prefix = folder_from("JINFER_LLAMA_CPP", "llama.cpp's programs").parent
    folder = tmp_path_factory.mktemp("llama_logits")
    flags = [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lllama", "-lggml"]
    subprocess.run(["c++", Path(__file__).with_name("llama_logits.cc"), *flags, "-o", folder / "logits"], check=True)

    def run(path, tokens):
        subprocess.run([folder / "logits", path, folder / "out", *map(str, tokens)], check=True, capture_output=True)
        return np.fromfile(folder / "out", np.float32).reshape(len(tokens), -1)

    return run


@pytest.fixture(scope="session")
def smollm():
    """Gives the path of a real model in the named type."""
    return lambda type: resolve(hf_repo=f"{SMOLLM}:{type}")


@pytest.fixture(scope="session")
def tiny_file(tmp_path_factory):
    """Gives the path of one of `tiny.MODELS` as a GGUF file."""

    @functools.cache
    def make(name, type="f32"):
        folder = tmp_path_factory.mktemp(name)
        convert(tiny.write_checkpoint(folder, name), folder / "model.gguf", type)
        return folder / "model.gguf"

    return make


@pytest.fixture(scope="session")
def drafter_file(tmp_path_factory):
    """Gives the path of one of `tiny_drafters.NAMES`."""
    return tiny_drafters.files_in(tmp_path_factory.mktemp("drafters"))


@pytest.fixture(scope="session")
def vision_files(tmp_path_factory):
    """Gives the paths of a tiny model and its projector, by `tiny_vision.KINDS`, `tiny.MODELS` and type."""
    return tiny_vision.files_in(tmp_path_factory.mktemp("vision"))


@pytest.fixture(scope="session")
def llm(tiny_file):
    with jinfer.LLM(tiny_file("qwen3", "q8_0"), threads=1) as llm:
        yield llm
