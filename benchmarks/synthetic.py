"""Writes a GGUF file with the shapes and tensor types of a real model, and random weights. It is good for timing."""

import argparse
import os
import sys
from pathlib import Path
from typing import Any

import gguf

from benchmarks import synthetic_dflash, synthetic_vocabulary
from benchmarks.synthetic_mixes import DENSE, FLASH_NEXT, MOE, assign_types
from benchmarks.synthetic_weights import random_tensor
from jinfer.errors import ModelError
from jinfer.hub.checkpoint import HASH_LISTS, HFConfig
from jinfer.hub.converters.registry import ARCHITECTURES
from jinfer.hub.weights import HEAD, Weight
from jinfer.hub.writer import write_gguf, write_header


def _shape(layers: int, width: int, heads: int, kv_heads: int, value_heads: int, **rest: int) -> dict[str, Any]:
    """A config.json. What the whole family shares is the converter's default."""
    return {
        "model_type": "qwen3_5_moe" if "num_experts" in rest else "qwen3_5",
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "linear_num_value_heads": value_heads,
        "vocab_size": synthetic_vocabulary.SIZE,
        "max_position_embeddings": 262_144,
        "rope_theta": 1e7,
    } | rest


_EXPERTS = {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
SHAPES = {
    "0.8B": _shape(24, 1024, 8, 2, 16, intermediate_size=3584, tie_word_embeddings=True),
    "27B": _shape(64, 5120, 24, 4, 48, intermediate_size=17408),
    "35B-A3B": _shape(40, 2048, 16, 2, 32, num_experts=256, num_experts_per_tok=8, **_EXPERTS),
    "Flash-Next": _shape(48, 2560, 24, 2, 48, num_experts=512, num_experts_per_tok=10)
    | {"model_type": "qwen4_exp", "output_gate_type": "sigmoid", "ple_layer_ids": [2], "eos_token_id": 248_044}
    | dict.fromkeys(_EXPERTS, 640)
    | {"indexer_n_heads": 4, "indexer_head_dim": 128, "indexer_budget": 2048, "indexer_compress_ratio": 4},
}


def _hash_lists(rows: int) -> dict[str, list[int]]:
    """For 16 heads of n-grams, with about so many rows each."""
    sizes = [rows + 3 + 12 * head for head in range(16)]
    lists = [23_703_573_157_769, 20_109_073_645_365, 8_052_911_324_071], sizes, [sum(sizes[:i]) for i in range(16)]
    return {f"model.layers.1.ple.ple_embedding{name}": values for name, values in zip(HASH_LISTS, lists, strict=True)}


def _mixes(shape: str) -> dict[str, Any]:
    return {"35B-A3B": MOE, "Flash-Next": FLASH_NEXT}.get(shape, DENSE)


def describe(
    shape: str, mix: str, layers: int | None = None, mtp: bool = False
) -> tuple[gguf.GGUFWriter, list[tuple[Weight, str]]]:
    """The model's keys, and its tensors with their types. An MTP block comes last, and changes nothing before it.

    A model that is cut also has its table of n-grams cut, from 320 million rows to one million.
    """
    for kind, name, known in [("shape", shape, list(SHAPES)), ("mix", mix, list(_mixes(shape)))]:
        if name not in known:
            raise ModelError(f"there is no {kind} {name!r}; known: {', '.join(known)}")
    config = SHAPES[shape]
    depth = SHAPES[shape]["num_hidden_layers"]
    if not 4 <= (layers := depth if layers is None else layers) <= depth:
        raise ModelError(f"the {shape} can be cut to between 4 layers, the first with attention, and {depth}")
    architecture, list_weights = ARCHITECTURES[config["model_type"]]
    writer = gguf.GGUFWriter(None, architecture)
    writer.add_name(f"synthetic-{shape}-{layers}L-{mix}")
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    hashes = _hash_lists(20_000_000 if layers == depth else 62_500)
    settings = config | {"num_hidden_layers": layers, "mtp_num_hidden_layers": mtp, "hash_lists": hashes}
    listed = list_weights(writer, HFConfig(Path(shape), settings))
    weights = [weight for weight in listed if weight.name != HEAD or not config.get("tie_word_embeddings")]
    rules = _mixes(shape)[mix]
    tensors = []
    for drafts in (False, True):
        part = [weight for weight in weights if weight.name.startswith(f"blk.{layers}.") == drafts]
        types = assign_types(part, rules)
        tensors += [(weight, types[weight.name]) for weight in part]
    return writer, tensors


def write(path: Path, shape: str, mix: str, layers: int | None = None, mtp: bool = False) -> None:
    """Writes the whole model, or one of so many layers. The same arguments give the same file."""
    writer, tensors = describe(shape, mix, layers, mtp)
    synthetic_vocabulary.add_vocabulary(writer)
    tied = SHAPES[shape].get("tie_word_embeddings", False)
    contents = [
        (weight, gguf.GGMLQuantizationType[type], random_tensor(weight, type, seed, tied))
        for seed, (weight, type) in enumerate(tensors)
    ]
    write_gguf(writer, Path(path), contents, "Generating")


def write_hollow(path: Path, shape: str, mix: str, mtp: bool = False, layers: int | None = None) -> None:
    """The model's header, with a hole in place of its weights, which takes no room on the disk."""
    _write_header(path, *describe(shape, mix, layers, mtp))


def write_hollow_dflash(path: Path, type: str = "Q8_0") -> None:
    """Likewise, the DFlash2 drafter of the 27B, with matrices of one type."""
    _write_header(path, *synthetic_dflash.describe(type))


def _write_header(path: Path, writer: gguf.GGUFWriter, tensors: list[tuple[Weight, str]]) -> None:
    synthetic_vocabulary.add_vocabulary(writer)
    size = write_header(writer, path, [(weight, gguf.GGMLQuantizationType[type]) for weight, type in tensors])
    os.truncate(path, path.stat().st_size + size + (len(tensors) + 1) * writer.data_alignment)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("mix", choices=DENSE)
    parser.add_argument("--layers", type=int, help="cut the model to so many layers")
    parser.add_argument("--mtp", action="store_true", help="add an MTP block, whose drafts are all but always wrong")
    try:
        write(**vars(parser.parse_args()))
    except ModelError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
