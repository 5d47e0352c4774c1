"""The lines that llama-server's users start with, on tiny files and with virtual devices for their GPUs."""

import logging
import re
from typing import NamedTuple

import httpx
import pytest

import jinfer
from jinfer.cli import main, serve
from tests.multimodal.images import data_url, noise, saved
from tests.serving.http.support import until
from tests.tiny_vision import with_markers

BOTH = "--device CPU0,CPU1"
SPLIT = "CPU0+CPU1"
TWO_GPUS = f"{BOTH} --mmproj PROJECTOR --no-mmproj-offload --ctx-size 131072 -b 4096 -ub 1024 --kv-unified"
TWO_GPUS += " --cache-type-k bf16 --cache-type-v bf16"
HOST_EXPERTS = f"{BOTH} --cpu-moe --flash-attn auto --spec-type draft-mtp --fit off --load-mode none --lazy-mode off"
HOST_EXPERTS += " -t 46 -c 0"
PLAIN = "--mmproj PROJECTOR -c 32768"


class Case(NamedTuple):
    """A model with its flags, and where they should put its blocks, its drafters and its projector."""

    model: str
    flags: str
    blocks: set[str]
    drafters: list[str]
    projector: str | None


CASES = {
    "tensor parallel": Case(
        "hybrid-mtp",
        f"{TWO_GPUS} --split-mode tensor --tensor-split 1,1 --spec-type draft-mtp",
        {SPLIT},
        [SPLIT],
        "CPU",
    ),
    "layer split": Case(
        "hybrid-mtp",
        f"{TWO_GPUS} --split-mode layer --tensor-split 50,50 --spec-type draft-dflash2 -md DRAFT -devd CPU0",
        {"CPU0", "CPU1"},
        ["CPU0"],
        "CPU",
    ),
    "one long sequence": Case(
        "hybrid-mtp",
        f"{BOTH} --split-mode tensor --no-mmap -np 1 -c 262144 -ctk q8_0 -ctv q8_0 -fa on --spec-type draft-mtp",
        {SPLIT},
        [SPLIT],
        None,
    ),
    "the second GPU": Case(
        "hybrid-mtp",
        "--device CPU1 -c 196608 -fa 1 --cache-reuse 256 --mmproj PROJECTOR --spec-type ngram-map-k4v,draft-mtp "
        "--spec-ngram-map-k4v-size-n 8 --spec-draft-n-max 3",
        {"CPU1"},
        ["CPU1"],
        "CPU1",
    ),
    "experts on the host": Case("moe-mtp", HOST_EXPERTS, {"CPU0", "CPU1", "CPU"}, ["CPU1"], None),
    "Flash-Next": Case("streams-mtp", HOST_EXPERTS, {"CPU0", "CPU1", "CPU"}, ["CPU1"], None),
    "a projector": Case("hybrid", PLAIN, {"CPU"}, [], "CPU"),
    **{
        flag: Case("hybrid", f"{PLAIN} --sleep-idle-seconds 0.1 {flag}", {"CPU"}, [], projector)
        for flag, projector in {"--fit off": "CPU", "--fit-target 0": "CPU", "--no-mmproj": None}.items()
    },
}


def names(groups):
    return ["+".join(device.name for device in group) for group in groups]


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_it_starts_and_answers(drafter_file, vision_files, tmp_path, monkeypatch, caplog, case):
    seen = {}

    def ask(service, engine, *_):
        url = re.search(r"listening on (\S+)", caplog.text)[1]
        greedy = {"n_predict": 12, "temperature": 0}
        seen.update(httpx.post(f"{url}/completion", json={"prompt": [5, 106, 207]} | greedy, timeout=60).json())
        if "--sleep-idle-seconds" in case.flags:
            until(lambda: httpx.get(f"{url}/props").json()["is_sleeping"])
            again = httpx.post(f"{url}/completion", json={"prompt": [5, 106, 207]} | greedy, timeout=60).json()
            assert again["content"] == seen["content"]
        message = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": data_url(saved(noise()))}}]}
        seen["chat"] = httpx.post(
            f"{url}/v1/chat/completions", json={"messages": [message]} | greedy, timeout=60
        ).json()
        seen["plan"] = engine.plan

    monkeypatch.setattr(serve, "_watch", ask)
    monkeypatch.setattr(serve, "exit_now", lambda *_: None)
    monkeypatch.setenv("GGML_CUDA_ALLREDUCE", "internal")
    files = {"DRAFT": drafter_file("dflash2"), "PROJECTOR": vision_files()[1]}
    model = with_markers(drafter_file(case.model), tmp_path / "model.gguf")
    words = [str(files.get(word, word)) for word in case.flags.split()]
    with caplog.at_level(logging.INFO, "jinfer"):
        serve.run(["-m", str(model), *words, "--host", "127.0.0.1", "--port", "0", "--grpc-port", "0"])
    plan = seen["plan"]
    assert seen["tokens_predicted"] == 12 and bool(seen["timings"].get("draft_n_accepted")) == bool(case.drafters)
    assert (set(names(plan.device_map.groups)), names(plan.drafter_groups)) == (case.blocks, case.drafters)
    assert ("using CPU1" in caplog.text) == ("CPU1" in case.flags)
    if case.projector:
        assert plan.projector_device.name == case.projector and seen["chat"]["usage"]["completion_tokens"] == 12
    else:
        assert "no projector is loaded" in caplog.text


@pytest.mark.parametrize("command", ["chat -p Hi", "bench", "perplexity -f FILE", "batch FILE OUT", "plan", None])
def test_every_way_in_takes_the_device_options(tmp_path, command):
    (tmp_path / "FILE").write_text('{"prompt": "Hi"}\n')
    with pytest.raises(jinfer.RequestError, match="Vulkan1: jinfer does not use Vulkan"):
        if command is None:
            jinfer.LLM("model.gguf", device=["Vulkan1"], tensor_split=[3, 1], n_gpu_layers="all")
        words = [str(tmp_path / word) if word in ("FILE", "OUT") else word for word in command.split()]
        main.run([*words, "-m", "model.gguf", "--device", "Vulkan1"])
