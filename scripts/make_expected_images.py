"""Rewrites the values for images in tests/expected with the outputs of transformers, in F32 on the CPU.

Run it from the repository's root, in the environment that make_expected.py describes, with Pillow added:

    /tmp/reference/bin/python -m scripts.make_expected_images

With --whole FILE it writes only SmolVLM's answers, at its usual number of tiles. JINFER_SMOLVLM_ANSWERS=FILE then
makes tests/multimodal/test_smolvlm.py check those.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForImageTextToText, AutoTokenizer, Idefics3Processor
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil, smart_resize

from tests import drawings, tiny_vision

EXPECTED = Path(__file__).resolve().parent.parent / "tests" / "expected"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
MAX_TOKENS = 24
FEW_TILES = {"disc": 1, "board": 1, "house": 1, "sign": 2, "flag": 2}  # along the longer side, within 192 tokens
IMAGES = [(230, 100, 1), (70, 135, 2)]  # width, height and seed
PROMPT = "<|im_start|>user\nfirst {} and then {} which one is the better?<|im_end|>\n<|im_start|>assistant\n"


def load(source: str | Path) -> Any:
    return AutoModelForImageTextToText.from_pretrained(source, dtype=torch.float32).eval()


def tiny_qwen(folder: Path, images: list[Any]) -> dict[str, Any]:
    model = load(tiny_vision.write_checkpoint(folder, tiny_vision.QWEN, "qwen35"))
    size = {"shortest_edge": 8 * 32**2, "longest_edge": 4096 * 32**2}
    inputs = Qwen2VLImageProcessorPil.from_pretrained(folder, patch_size=16, size=size)(images, return_tensors="pt")
    pads = [
        f"<|vision_start|>{'<|image_pad|>' * (int(grid.prod()) // 4)}<|vision_end|>" for grid in inputs.image_grid_thw
    ]
    ids = AutoTokenizer.from_pretrained(folder)(PROMPT.format(*pads), return_tensors="pt").input_ids
    logits = model(ids, mm_token_type_ids=(ids == model.config.image_token_id).int(), **inputs).logits[0]
    flat = model(ids, position_ids=torch.arange(ids.shape[1])[None], **inputs).logits[0]
    assert (effect := (logits - flat)[-1].abs().max()) > 0.02, f"a test could miss M-RoPE, whose effect is {effect}"
    rows = model.model.visual(inputs.pixel_values, inputs.image_grid_thw).pooler_output
    return {"prompt": ids[0], "rows": rows, "logits": logits.flip(0)[::4].flip(0)}


def tiny_idefics(folder: Path, images: list[Any]) -> dict[str, Any]:
    model = load(tiny_vision.write_checkpoint(folder, tiny_vision.IDEFICS, "llama"))
    image_processor = Idefics3ImageProcessorPil.from_pretrained(folder, max_image_size={"longest_edge": 64})
    processor = Idefics3Processor(image_processor, AutoTokenizer.from_pretrained(folder), image_seq_len=4)
    inputs = processor(text=PROMPT.format("<image>", "<image>"), images=images, return_tensors="pt")
    rows = model.model.connector(model.model.vision_model(inputs.pixel_values[0]).last_hidden_state).flatten(0, 1)
    return {"prompt": inputs.input_ids[0], "rows": rows, "logits": model(**inputs).logits[0].flip(0)[::4].flip(0)}


def sizes() -> dict[str, Any]:
    """Rows of a width, a height, and the rows and columns of Qwen's tokens and of SmolVLM's tiles."""
    rng = np.random.RandomState(0)
    processor = Idefics3ImageProcessorPil.from_pretrained(SMOLVLM)
    found = []
    for width, height in [
        (48, 80),
        (112, 1040),
        (1920, 1080),
        *np.exp(rng.uniform(3.4, 8.6, (200, 2))).astype(int).tolist(),
    ]:
        tokens = [side // 32 for side in smart_resize(height, width, 32, 8 * 32**2, 4096 * 32**2)]
        found.append([width, height, *tokens, *processor.get_number_of_image_patches(height, width, {})[1:]])
    return {"sizes": np.array(found, np.int16)}


def tiny() -> None:
    images = [drawings.discs(*size) for size in IMAGES]
    values = sizes() | {"images": np.array(IMAGES)}
    for kind, run in zip(tiny_vision.KINDS, (tiny_qwen, tiny_idefics), strict=True):
        with tempfile.TemporaryDirectory() as folder:
            values |= {f"{kind}-{name}": array.numpy() for name, array in run(Path(folder), images).items()}
    np.savez(EXPECTED / "tiny_images.npz", **values)


def smolvlm(out: Path, few_tiles: bool) -> None:
    model = load(SMOLVLM)
    tokenizer = AutoTokenizer.from_pretrained(SMOLVLM)
    lines = []
    for name, (image, question) in drawings.scenes().items():
        size = {"longest_edge": 512 * (FEW_TILES[name] if few_tiles else 4)}
        processor = Idefics3Processor(Idefics3ImageProcessorPil.from_pretrained(SMOLVLM, size=size), tokenizer, 64)
        messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        inputs = processor(text=text, images=[image], return_tensors="pt")
        options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        output = model.generate(**inputs, max_new_tokens=MAX_TOKENS, **options)
        length = inputs.input_ids.shape[1]
        ids = output.sequences[0, length:].tolist()
        best = torch.cat(output.logits).topk(2).values
        margins = [round(float(first - second), 4) for first, second in best]
        answer = {"name": name, "image_max_tokens": 192 if few_tiles else None, "prompt_tokens": length}
        lines.append(json.dumps(answer | {"text": tokenizer.decode(ids), "token_ids": ids, "margins": margins}))
        out.write_text("[\n" + ",\n".join(lines) + "\n]\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--whole", type=Path, metavar="FILE")
    torch.set_grad_enabled(False)
    if not (whole := parser.parse_args().whole):
        tiny()
    smolvlm(whole or EXPECTED / "smolvlm_greedy.json", few_tiles=not whole)


if __name__ == "__main__":
    main()
