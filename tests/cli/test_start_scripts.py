"""The lines that llama-server's users start with, on tiny files and with virtual devices for their cards."""

import logging
import re

import httpx
import pytest

import jinfer
from jinfer.cli import main, serve

BOTH = "--device CPU0,CPU1"
FIRST = f"{BOTH} --ctx-size 131072 -b 4096 -ub 1024 --cache-type-k bf16 --cache-type-v bf16 --kv-unified"
FIRST += " --no-mmproj-offload"
# The model, its flags, the groups that hold its blocks, and those of its drafters.
CASES = {
    "tensor split": (
        "hybrid-mtp",
        f"{FIRST} --split-mode tensor --tensor-split 1,1 --spec-type draft-mtp",
        {"CPU0+CPU1"},
        ["CPU0+CPU1"],
    ),
    "layer split": (
        "hybrid-mtp",
        f"{FIRST} --split-mode layer --tensor-split 50,50 --spec-type draft-dflash2 -md DRAFT -devd CPU0",
        {"CPU0", "CPU1"},
        ["CPU0"],
    ),
    "one long sequence": (
        "hybrid-mtp",
        f"{BOTH} --split-mode tensor --no-mmap -np 1 -c 262144 -ctk q8_0 -ctv q8_0 -fa on --spec-type draft-mtp",
        {"CPU0+CPU1"},
        ["CPU0+CPU1"],
    ),
    "experts on the host": (
        "moe-mtp",
        f"{BOTH} --cpu-moe --flash-attn auto --spec-type draft-mtp --fit off --load-mode none "
        "--lazy-mode off -t 46 -c 0",
        {"CPU0", "CPU1", "CPU"},
        ["CPU1"],
    ),
    "no choice": ("hybrid", "-c 32768", {"CPU"}, []),
}


def names(groups):
    return ["+".join(device.name for device in group) for group in groups]


@pytest.mark.slow
@pytest.mark.parametrize(("model", "flags", "blocks", "drafters"), CASES.values(), ids=CASES)
def test_it_starts_and_answers(drafter_file, monkeypatch, caplog, model, flags, blocks, drafters):
    seen = {}

    def ask(service, _):
        url = re.search(r"listening on (\S+)", caplog.text)[1]
        body = {"prompt": [5, 106, 207], "n_predict": 12, "temperature": 0}
        seen.update(httpx.post(f"{url}/completion", json=body, timeout=60).json(), plan=service.prompter.engine.plan)
        raise KeyboardInterrupt

    monkeypatch.setattr(serve, "_watch", ask)
    words = [str(drafter_file("dflash2")) if word == "DRAFT" else word for word in flags.split()]
    with caplog.at_level(logging.INFO, "jinfer"):
        serve.run(["-m", str(drafter_file(model)), *words, "--host", "127.0.0.1", "--port", "0", "--grpc-port", "0"])
    assert seen["tokens_predicted"] == 12 and bool(seen["timings"].get("draft_n_accepted")) == bool(drafters)
    assert (set(names(seen["plan"].layout.groups)), names(seen["plan"].drafter_groups)) == (blocks, drafters)
    assert ("using CPU1" in caplog.text) == (BOTH in flags)


@pytest.mark.parametrize("command", ["chat -p Hi", "bench", "perplexity -f FILE", "batch FILE OUT", "plan", None])
def test_every_way_in_takes_the_device_options(tmp_path, command):
    (tmp_path / "FILE").write_text('{"prompt": "Hi"}\n')
    with pytest.raises(jinfer.RequestError, match="Vulkan1: jinfer does not use Vulkan"):
        if command is None:
            jinfer.LLM("model.gguf", device=["Vulkan1"], tensor_split=[3, 1], n_gpu_layers="all")
        words = [str(tmp_path / word) if word in ("FILE", "OUT") else word for word in command.split()]
        main.run([*words, "-m", "model.gguf", "--device", "Vulkan1"])
