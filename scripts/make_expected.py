"""Rewrites tests/expected with the outputs of transformers, in F32 on the CPU.

jinfer does not depend on torch, so run this from an environment of its own:

    python -m venv /tmp/reference
    /tmp/reference/bin/pip install torch "transformers>=5.27"
    /tmp/reference/bin/python scripts/make_expected.py
"""

import json
import runpy
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

TESTS = Path(__file__).resolve().parent.parent / "tests"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_TOKENS = 32
POSITIONS = [0, 1, 2, 3, 7, 8, 15, 16, 17, 24, 31, 32, 33, 40, 46, 47]

_GOODS = ["timber", "salt", "wool", "copper", "barley", "glass", "olive oil"]
_LEDGER = " ".join(
    f"On day {day} the harbour received {day * 37 % 90 + 10} crates of {_GOODS[day % len(_GOODS)]}."
    for day in range(1, 21)
)
PROMPTS = [
    "What is the capital of France?",
    "Hi",
    "Explain in two sentences why the sea is salty.",
    "Write the opening of a story about a lighthouse keeper who is afraid of the dark.",
    "List five things to pack for a winter hike.",
    "Make this more polite: \"Send me the report now, it's late and I won't wait.\"",
    "Write a Python function that checks whether a string is a palindrome.",
    'What does this print?\n\n```c\nfor (int i = 0; i < 3; i++) {\n\tprintf("%d\\n", i << 2);\n}\n```',
    "Write an SQL query that counts the orders of each customer in the table `orders`.",
    'Add the key "age" with the value 41 to this JSON: {"name": "Ada", "tags": ["x", "y"]}',
    "What is 17 + 26?",
    "A train covers 1,250.5 km in 8 hours. What is its average speed?",
    "Continue the sequence: 1, 1, 2, 3, 5, 8, 13,",
    "请用中文介绍一下长城。",
    "「おはようございます」を英語に翻訳してください。",
    "안녕하세요! 오늘 날씨가 어때요?",
    "What story do these emoji tell? 🐢🏁🐇💤🏆 👩‍👩‍👧",
    "Où se trouve la plus vieille forêt d'Europe ? Réponds en français.",
    "  Fix   the spacing\n\n\nin this    text .  ",
    f"{_LEDGER}\n\nWhat did the harbour receive on day 12?",
]


def load(source: str | Path) -> Any:
    return AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, attn_implementation="eager").eval()


def image_coordinates() -> np.ndarray:
    """[time, row, column] of 48 tokens: 9 of text, an image of 4 by 6, and 15 of text."""
    image = 9 + np.indices((1, 4, 6)).reshape(3, -1)
    before = np.arange(9)
    after = image.max() + 1 + np.arange(15)
    return np.hstack([np.tile(before, (3, 1)), image, np.tile(after, (3, 1))]).astype(np.int32)


def tiny_logits() -> dict[str, Any]:
    tiny = runpy.run_path(str(TESTS / "tiny.py"))
    tokens = np.random.RandomState(1).randint(tiny["IM_END"] + 1, size=48).astype(np.int32)

    def run(name: str, coordinates: np.ndarray | None = None, **changes: Any) -> np.ndarray:
        position_ids = None if coordinates is None else torch.tensor(coordinates)[:, None].long()
        with tempfile.TemporaryDirectory() as folder:
            model = load(tiny["write_checkpoint"](Path(folder), name, **changes))
            return model(torch.tensor(tokens)[None].long(), position_ids=position_ids).logits[0, POSITIONS].numpy()

    logits = {name: run(name) for name in tiny["MODELS"]}
    for name, config in tiny["MODELS"].items():
        if "rope_scaling" in config:
            effect = np.abs(logits[name] - logits[config["model_type"]]).max()
            assert effect > 0.1, f"a test could miss the scaling of {name}, which moves the logits by only {effect}"
    for change in [{"indexer_budget": 64}, {"eos_token_id": tiny["IM_END"]}]:
        effect = np.abs(logits["qwen4exp"] - run("qwen4exp", **change)).max()
        assert effect > 0.1, f"a test could not tell qwen4exp from one with {change}, which is only {effect} away"
    coordinates = image_coordinates()
    logits["qwen4exp-mrope"] = run("qwen4exp", coordinates)
    logits["qwen35-mrope"] = run("qwen35", coordinates)
    mistakes = {"text positions": None, "time alone": coordinates[[0, 0, 0]], "swapped axes": coordinates[[0, 2, 1]]}
    for mistake, wrong in mistakes.items():
        effect = np.abs(logits["qwen35-mrope"] - run("qwen35", wrong)).max()
        assert effect > 0.1, f"a test could miss M-RoPE with {mistake}, which moves the logits by only {effect}"
    return {"tokens": tokens, "positions": np.array(POSITIONS, np.int32), "coordinates": coordinates} | logits


def greedy(model: Any, tokenizer: Any, prompt: str) -> dict[str, Any]:
    messages = [{"role": "user", "content": prompt}]
    prompt_ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"]
    token_ids: list[int] = []
    margins = []
    cache = None
    while len(token_ids) < MAX_TOKENS and tokenizer.eos_token_id not in token_ids:
        output = model(torch.tensor([token_ids[-1:] or prompt_ids]), cache=cache, logits_to_keep=1)
        cache = output.cache
        best = output.logits[0, -1].topk(2)
        token_ids.append(int(best.indices[0]))
        margins.append(round(float(best.values[0] - best.values[1]), 4))
    return {"prompt": prompt, "prompt_ids": prompt_ids, "token_ids": token_ids, "margins": margins}


def main() -> None:
    torch.set_grad_enabled(False)
    expected = TESTS / "expected"
    expected.mkdir(exist_ok=True)
    np.savez(expected / "tiny_logits.npz", **tiny_logits())
    model = load(SMOLLM)
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    lines = [json.dumps(greedy(model, tokenizer, p), ensure_ascii=False, separators=(",", ":")) for p in PROMPTS]
    (expected / "smollm2_greedy.json").write_text("[\n" + ",\n".join(lines) + "\n]\n", encoding="utf-8")


if __name__ == "__main__":
    main()
