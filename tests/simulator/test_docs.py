"""The docs' commands for GPUs, with tiny models in the place of theirs."""

import re
import shlex
import signal
import subprocess

import httpx
import pytest

from tests import tiny_vision
from tests.simulator.support import ROOT, SCRIPT, SECONDS

pytestmark = pytest.mark.slow

# `jinfer doctor` is left out, since its products of 4096 x 4096 would overrun its own time limit.
PAGES = "guide/install", "guide/agents", "guide/gpus", "chat", "engine"
# A command is for GPUs if it names them, or a model that is too large for a CPU.
FOR_GPUS = re.compile(r"CUDA|--list-devices|27B|35B")
# A tiny model needs no more than this, and it compiles sooner.
SMALL = ["-np", "1", "-ub", "32", "--no-warmup"]


def documented_commands():
    for page in PAGES:
        for block in re.findall(r"(?s)```sh\n(.*?)```", (ROOT / f"docs/{page}.md").read_text()):
            for line in block.replace("\\\n", " ").splitlines():
                command = shlex.join(shlex.split(line, comments=True))
                if command.startswith("jinfer ") and FOR_GPUS.search(command):
                    yield command


def with_tiny_models(arguments, model_file, vision_files, folder):
    model = model_file("moe-mtp" if any("A3B" in argument for argument in arguments) else "hybrid-mtp")
    replacements = {"-m": model, "-md": model_file("dflash2"), "-c": 512}
    if "--mmproj" in arguments:
        replacements["-m"] = tiny_vision.with_markers(model, folder / "model.gguf")
        replacements["--mmproj"] = vision_files(type="q8_0")[1]
    flags = ["", *arguments]
    return [str(replacements.get(flag, argument)) for flag, argument in zip(flags, arguments, strict=False)]


def ask_server(simulator, arguments):
    """Starts a server, has it write four tokens, and stops it."""
    command = [SCRIPT, "86,86", *arguments, *SMALL, "--port", "0", "--grpc-port", "0"]
    with subprocess.Popen(command, env=simulator.environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            log = ""
            while not re.search(r"(?m)^ready", log):
                line = process.stderr.readline()
                assert line, log
                log += line
            url = re.search(r"http://[\d.:]+", log)[0]
            request = {"prompt": "Hello", "n_predict": 4, "ignore_eos": True}
            reply = httpx.post(f"{url}/completion", json=request, timeout=SECONDS)
            process.send_signal(signal.SIGTERM)
            log += process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert process.returncode == 0, log
    assert reply.json()["tokens_predicted"] == 4
    assert "on CUDA" in log
    assert "plain-JAX reference" not in log


@pytest.mark.parametrize("command", list(documented_commands()))
def test_a_documented_command_runs(simulator, model_file, vision_files, tmp_path, command):
    arguments = with_tiny_models(shlex.split(command)[1:], model_file, vision_files, tmp_path)
    if arguments[0] == "serve" and "-m" in arguments:
        ask_server(simulator, arguments)
    else:
        done = simulator.run("86,86", *arguments)
        assert done.returncode == 0, done.stdout + done.stderr
