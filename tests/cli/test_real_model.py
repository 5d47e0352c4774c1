"""SmolLM2-135M, against transformers and llama.cpp."""

import hashlib
import json
import re
from pathlib import Path

import pytest

import jinfer

pytestmark = pytest.mark.slow

NEAR_TIE = 0.02  # in logits; the KV cache is F16, and transformers ran in F32
CASES = json.loads((Path(__file__).parents[1] / "expected/smollm2_greedy.json").read_text())
# What llama-perplexity b9222 printed, by the SHA-256 of the model and the text. It takes a minute for any others.
RECORDED = {
    "604c37d1799fde6eb24876e7b73d469518b90831abb3ad6391961371b7a2d11a": 9.8609,
    "5dfdc1a41268a20c432d8b3223772ce9217c858a8f2b4e3f70bd939436fc82e1": 10.1461,
}


def test_the_readme_command(jinfer_command, monkeypatch):
    monkeypatch.delenv("XLA_FLAGS", raising=False)  # it is compiled as a user's would be
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    status, out, _ = jinfer_command("chat", "-hf", model, "-p", "What is the capital of France?", "--seed", 1, "-n", 40)
    assert status == 0 and "Paris" in out


def test_greedy_replies_are_those_of_transformers(smollm):
    with jinfer.LLM(smollm("f16"), temperature=0, max_tokens=32) as llm:
        replies = llm.generate([case["prompt_ids"] for case in CASES])
    for reply, case in zip(replies, CASES, strict=True):
        for ours, theirs, margin in zip(reply.token_ids, case["token_ids"], case["margins"], strict=True):
            if ours != theirs:
                assert margin < NEAR_TIE, case["prompt"]
                break
    assert sum(reply.token_ids == case["token_ids"] for reply, case in zip(replies, CASES, strict=True)) >= 17


@pytest.mark.parametrize("type", ["q8_0", "q4_k_m"])
def test_perplexity_is_llama_cpps(jinfer_command, llama_cpp, smollm, tmp_path, type):
    from pydoc_data.topics import topics

    text = tmp_path / "text.txt"
    path = tmp_path / "model.gguf"
    text.write_text(topics["execmodel"] + topics["compound"])
    llama_cpp("llama-quantize", smollm("f16"), path, type)
    arguments = "-m", path, "-f", text, "-c", 512, "--chunks", 20
    recorded = RECORDED.get(hashlib.sha256(path.read_bytes() + text.read_bytes()).hexdigest())
    theirs = recorded or float(re.search(r"\[20\]([\d.]+)", llama_cpp("llama-perplexity", *arguments))[1])
    ours = float(re.match(r"perplexity ([\d.]+)", jinfer_command("perplexity", *arguments)[1])[1])
    assert ours == pytest.approx(theirs, rel=0.005)
