"""What a DFlash drafter's header says beyond the sizes that every model has."""

import math
from dataclasses import dataclass

import numpy as np

from jinfer.models.config import Config, read_size
from jinfer.weights.header import Header

MAX_BLOCK = 256
MAX_CANDIDATES = 1024
MAX_CONVOLUTION = 64


@dataclass(frozen=True)
class DFlash2Sizes:
    kernel: int  # rows that a convolution reads
    group: int  # channels that share its dynamic weights
    rank: int
    candidates: int


@dataclass(frozen=True)
class DFlashSizes:
    block: int  # the last sampled token, and the drafts after it
    taps: tuple[int, ...]  # the target's residuals that it reads
    mask_token: int
    causal: bool
    windows: tuple[int, ...]  # by layer; 0 is none
    vocabulary: int
    outputs: int  # rows of the head
    embedding_scale: float
    logit_scale: float
    logit_cap: float  # 0 is none
    dflash2: DFlash2Sizes | None


def read_sizes(header: Header, config: Config) -> DFlashSizes:
    if "markov_w1.weight" in header.tensors:
        raise header.error("a DSpark drafter, which jinfer cannot run; it runs DFlash and DFlash2")
    taps = header.get("dflash.target_layers", np.ndarray)
    if not taps.size or taps.dtype.kind not in "iu":
        raise header.error("dflash.target_layers is not a list of layers")
    mask = header.get("tokenizer.ggml.mask_token_id", int)
    if not 0 <= mask < config.vocab_size:
        raise header.error(f"the mask token {mask} is outside the vocabulary of {config.vocab_size:,}")
    outputs = header.tensors["d2t"].shape[-1] if "d2t" in header.tensors else config.vocab_size
    if "d2t" in header.tensors and "output.weight" not in header.tensors:
        raise header.error("it has a reduced vocabulary (d2t), but no head of its own")
    return DFlashSizes(
        block=read_size(header, "block_size", 16, least=2, most=MAX_BLOCK),
        taps=tuple(taps.tolist()),
        mask_token=mask,
        causal=header.get("dflash.attention.causal", bool, False),
        windows=_read_windows(header, config.layers),
        vocabulary=config.vocab_size,
        outputs=outputs,
        embedding_scale=_read_factor(header, "embedding_scale") or 1.0,
        logit_scale=_read_factor(header, "logit_scale") or 1.0,
        logit_cap=_read_factor(header, "final_logit_softcapping"),
        dflash2=_read_dflash2(header, config.width, outputs) if "selector_hidden.weight" in header.tensors else None,
    )


def _read_windows(header: Header, layers: int) -> tuple[int, ...]:
    window = read_size(header, "attention.sliding_window", 0, least=0)
    windowed = header.get("dflash.attention.sliding_window_pattern", np.ndarray, np.ones(layers, bool))
    if len(windowed) != layers:
        raise header.error(f"dflash.attention.sliding_window_pattern names {len(windowed)} of {layers} layers")
    return tuple(window if flag else 0 for flag in windowed)


def _read_factor(header: Header, key: str) -> float:
    """Reads a factor. As in llama.cpp, 0 stands for none."""
    value = header.get(f"dflash.{key}", float, 0.0)
    if not 0 <= value < math.inf:
        raise header.error(f"dflash.{key} is {value}")
    return value


def _read_dflash2(header: Header, width: int, outputs: int) -> DFlash2Sizes:
    group = read_size(header, "conv_group_size")
    if width % group:
        raise header.error(f"a width of {width} cannot be split into convolution groups of {group}")
    return DFlash2Sizes(
        kernel=read_size(header, "conv_kernel_size", most=MAX_CONVOLUTION),
        group=group,
        rank=read_size(header, "selector_rank"),
        candidates=read_size(header, "selector_top_k", most=min(outputs, MAX_CANDIDATES)),
    )
