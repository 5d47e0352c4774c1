"""Rounds of a short request, a fresh long prompt and an image, on two virtual devices and tiny models.

It fails unless the answers are those of one device without drafts, and prints the resident memory as it goes.
"""

import argparse
import random
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import psutil
from PIL import Image

import jinfer
from jinfer.models.config import length_override
from jinfer.weights.header import read_header
from tests import tiny_drafters, tiny_vision


def requests(llm: jinfer.LLM, seed: int, tokens: int) -> list[jinfer.Reply]:
    rng = random.Random(seed)
    size = rng.randint(100, 900), rng.randint(100, 900), 3
    image = Image.fromarray(np.random.default_rng(seed).integers(256, size=size, dtype=np.uint8))
    parts = [{"type": "image", "image": image}, {"type": "text", "text": "What is this?"}]
    return [
        llm.generate(rng.choices(range(256), k=10)),
        llm.generate(rng.choices(range(256), k=tokens)),
        llm.chat([{"role": "user", "content": parts}]),
    ]


def rounds(path: Path, args: argparse.Namespace, **options: Any) -> Iterator[list[jinfer.Reply]]:
    """The pool holds little more than one long prompt, so each round displaces the last."""
    sizes = {"ctx_size": args.tokens + 2048, "cache_ram": 64, "cache_type_k": "f32", "cache_type_v": "f32"}
    sizes["override_kv"] = length_override(read_header(path), args.tokens + 2048)
    with jinfer.LLM(path, temperature=0, max_tokens=32, threads=args.threads, **sizes, **options) as llm:
        for seed in range(args.rounds):
            yield requests(llm, seed, args.tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--tokens", type=int, default=24_000, help="of the long prompt")
    parser.add_argument("--threads", type=int, default=1, help="for each device")
    args = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 2)
    with tempfile.TemporaryDirectory() as name:
        file = tiny_drafters.files_in(folder := Path(name))
        _, projector = tiny_vision.files_in(folder)()
        path = tiny_vision.with_markers(file("hybrid-mtp"), folder / "model.gguf")
        alone = rounds(path, args, mmproj=projector, device="CPU", spec_type="none")
        wanted = [[reply.token_ids for reply in replies] for replies in alone]
        for what, options in {
            "Tensor split with MTP": {"split_mode": "tensor", "spec_type": "draft-mtp"},
            "Layer split with DFlash2": {"spec_type": "draft-dflash2", "spec_draft_model": file("dflash2")},
        }.items():
            accepted = 0
            resident = []
            split = rounds(path, args, mmproj=projector, device="CPU0,CPU1", spec_draft_n_max=3, **options)
            for index, replies in enumerate(split):
                assert [reply.token_ids for reply in replies] == wanted[index], f"{what}: round {index + 1} differs"
                accepted += sum(reply.timings.draft_n_accepted for reply in replies)
                resident.append(psutil.Process().memory_info().rss >> 20)
            print(f"{what}: the same answers, {accepted} drafts accepted; MiB after each round: {resident}", flush=True)


if __name__ == "__main__":
    main()
