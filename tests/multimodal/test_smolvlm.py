"""SmolVLM-256M, against transformers. See scripts/make_expected_images.py for the check with all tiles."""

import json
import os
from pathlib import Path

import pytest

import jinfer
from tests.drawings import scenes

pytestmark = pytest.mark.slow

NEAR_TIE = 0.02  # in logits; the KV cache is F16, and transformers ran in F32
ANSWERS = os.environ.get("JINFER_SMOLVLM_ANSWERS") or Path(__file__).parents[1] / "expected/smolvlm_greedy.json"
CASES = json.loads(Path(ANSWERS).read_text())


def test_greedy_answers_are_those_of_transformers():
    options = {"image_max_tokens": CASES[0]["image_max_tokens"], "ctx_size": 2048, "parallel": 1, "spec_type": "none"}
    images = scenes()
    equal = 0
    with jinfer.LLM(hf_repo="HuggingFaceTB/SmolVLM-256M-Instruct:bf16", warmup=False, **options) as llm:
        for case in CASES:
            image, question = images[case["name"]]
            content = [{"type": "image", "image": image}, {"type": "text", "text": question}]
            reply = llm.chat([{"role": "user", "content": content}], temperature=0, max_tokens=len(case["token_ids"]))
            assert reply.usage.prompt_tokens == case["prompt_tokens"]
            equal += reply.token_ids == case["token_ids"]
            for ours, theirs, margin in zip(reply.token_ids, case["token_ids"], case["margins"], strict=True):
                if ours != theirs:
                    assert margin < NEAR_TIE, case["name"]
                    break
    assert equal >= len(CASES) - 1
