"""Refuses a file whose header asks for mathematics that jinfer does not have.

Of the keys that llama.cpp reads for these architectures, those below change the logits and are not implemented. The
others are implemented, imply tensors that the loader would refuse, or matter only to embeddings and classifiers.
"""

import math
from typing import Any

import numpy as np

from jinfer.weights.header import Header

_ROTATED = "prism.hadamard."


def refuse_unsupported_keys(header: Header, head_size: int, has_experts: bool) -> None:
    architecture = header.get("general.architecture", str)
    supported: dict[str, list[Any]] = {
        "attention.value_length": [head_size],
        "rope.section_order": ["tyxz"],
        "classifier_free_guidance": [False],
    }
    if has_experts:
        supported["expert_group_count"] = [0, 1]
    else:
        supported["expert_count"] = [0]
    if architecture == "dflash":
        supported["attention.scale"] = [0, head_size**-0.5]
        supported["attention.value_scale"] = [0, 1]
        supported["attention.rope_pattern"] = [1]
        supported["attention.kv_lora_rank"] = [0]
        supported["hyper_connection.count"] = [0]
        supported["hidden_activation"] = ["silu"]
    else:
        supported["attention.causal"] = [True]
    _require(header, architecture, supported)


def refuse_unsupported_projector_keys(header: Header, heads: int, head_size: int) -> None:
    """Checks a projector's keys.

    llama.cpp also reads feature layers, grid pinpoints, slices, the merge type and the window pattern from every file,
    but uses none of them for these types of projector.
    """
    supported: dict[str, list[Any]] = {
        "use_silu": [False],
        "vision.attention.head_count_kv": [heads],
        "vision.attention.head_dim": [0, head_size],
    }
    _require(header, "clip", supported)


def _require(header: Header, prefix: str, supported: dict[str, list[Any]]) -> None:
    for key in header.metadata:
        if key.startswith(_ROTATED):
            raise header.error(f"its weights are rotated by a Hadamard transform ({key}), which jinfer cannot run")
    for name, choices in supported.items():
        key = f"{prefix}.{name}"
        for value in _as_list(header.metadata.get(key, [])):
            if not any(_is_same(value, choice) for choice in choices):
                raise header.error(f"{key} is {value!r:.60}, and jinfer runs this model only with {choices[-1]!r}")


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, np.ndarray):
        return value.tolist()
    return value if isinstance(value, list) else [value]


def _is_same(value: Any, choice: Any) -> bool:
    if isinstance(value, float) and not isinstance(choice, str):
        return math.isclose(value, choice, rel_tol=1e-6)
    return bool(value == choice)
