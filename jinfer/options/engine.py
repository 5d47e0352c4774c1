"""The options of the KV cache, the scheduler, saved conversations and images."""

from dataclasses import dataclass, replace
from typing import Any

from jinfer.options.declare import (
    MAX_CONTEXT,
    SWITCH,
    TEXT,
    Kind,
    OptionGroup,
    UnsupportedError,
    choice,
    integer,
    number,
    option,
)

KV_TYPES = ("f32", "f16", "bf16", "q8_0", "q4_0")
MEBIBYTES = integer(0, 1 << 30)
AUTO_SLOTS = 4


def _check_kv_type(value: Any) -> str:
    if value in ("f8_e4m3", "q5_1", "q5_0", "q4_1", "iq4_nl"):
        raise UnsupportedError(f"jinfer has no kernels for a {value} cache; use one of {', '.join(KV_TYPES)}")
    return choice(*KV_TYPES).check(value)


def _check_margins(value: Any) -> int | tuple[int, ...]:
    if isinstance(value, str):
        value = [int(text) for text in value.split(",")]
    if not isinstance(value, list | tuple):
        value = [value]
    first, *rest = map(MEBIBYTES.check, value)
    return (first, *rest) if rest else first


KV_TYPE = replace(choice(*KV_TYPES), check=_check_kv_type)
SLOTS = Kind(
    f"a whole number from 1 to 256, or -1 for {AUTO_SLOTS}",
    lambda value: AUTO_SLOTS if value == -1 else integer(1, 256).check(value),
    int,
)
IMAGE_TOKENS = Kind(
    "a whole number from 1 to 65,536, or -1 for the projector's own",
    lambda value: None if value in (-1, 0) else integer(1, 1 << 16).check(value),
    int,
)
IDLE_SECONDS = Kind(
    "a number from 0.1 to 1e+09, or -1", lambda value: -1 if value == -1 else number(0.1, 1e9).check(value), float
)
MARGINS = Kind(f"{MEBIBYTES.wants}, or a comma-separated list of them", _check_margins)


@dataclass(frozen=True)
class EngineOptions(OptionGroup):
    """Engine"""

    ctx_size: int | None = option(
        None, integer(0, MAX_CONTEXT), "tokens in the KV cache; 0 is the trained length, and unset as much of that "
        "as fits", "-c", env="CTX_SIZE",
    )  # fmt: skip
    parallel: int = option(
        AUTO_SLOTS, SLOTS, "slots for continuous batching: the sequences that run at once", "-np", env="N_PARALLEL"
    )
    kv_unified: bool = option(
        True, SWITCH, "a request may use the whole KV cache; with `-no-kvu`, only its share", "-kvu", "-no-kvu",
        env="KV_UNIFIED",
    )  # fmt: skip
    batch_size: int | None = option(None, integer(1, MAX_CONTEXT), "lowers -ub to this", "-b", env="BATCH")
    ubatch_size: int = option(
        512, integer(1, 16384), "most tokens in one step, and so in a chunk of a prefill", "-ub", env="UBATCH"
    )
    cache_type_k: str = option("f16", KV_TYPE, "type of the KV cache's keys", "-ctk", env="CACHE_TYPE_K")
    cache_type_v: str = option("f16", KV_TYPE, "type of the KV cache's values", "-ctv", env="CACHE_TYPE_V")
    fit_target: int | tuple[int, ...] | None = option(
        None,
        MARGINS,
        "MiB that the memory plan leaves free, on all devices or on each; unset is up to 1024",
        "-fitt",
        env="FIT_TARGET",
    )
    fit_ctx: int = option(
        4096, integer(1, MAX_CONTEXT), "the least that an unset context shrinks to", "-fitc", env="FIT_CTX"
    )
    cache_ram: int | None = option(
        None, integer(-1, 1 << 30), "MiB of host memory that the prefix cache swaps to; -1 is all that is free, and "
        "unset up to 8192", "-cram", env="CACHE_RAM",
    )  # fmt: skip
    checkpoint_ram: int | None = option(None, MEBIBYTES, "MiB for snapshots of recurrent state; unset is up to 2048")
    ctx_checkpoints: int = option(32, integer(0, 4096), "most snapshots on the device", "-ctxcp", env="CTX_CHECKPOINTS")
    checkpoint_min_step: int = option(
        8192,
        integer(32, MAX_CONTEXT),
        "tokens between snapshots in a long prompt",
        "-cms",
        env="CHECKPOINT_MIN_SPACING_NT",
    )
    warmup: bool = option(True, SWITCH, "skip the warm-up run that brings the weights into memory")
    sleep_idle_seconds: float = option(
        -1, IDLE_SECONDS, "seconds without a request after which the model's memory is freed; -1 is never"
    )
    step_timeout: float = option(
        300, number(0, 1e9), "seconds without any progress after which a step counts as hung; 0 is never"
    )
    slot_save_path: str | None = option(
        None,
        TEXT,
        "a folder for the disk cache, which keeps conversations over a sleep or a restart",
        env="SLOT_SAVE_PATH",
    )
    slot_save_size: int = option(
        32768, integer(-1, 1 << 30), "MiB of the disk cache, not counting named saves; -1 is no limit"
    )
    slot_save_seconds: float = option(60, number(0, 1e9), "the most time that saving may add to a shutdown")
    mmproj: str | None = option(
        None, TEXT, "the multimodal projector's GGUF file, for image input", "-mm", env="MMPROJ"
    )
    mmproj_auto: bool = option(
        True, SWITCH, "load no projector, not even that of -mm",
        "--no-mmproj", env="MMPROJ_AUTO",
    )  # fmt: skip
    mmproj_offload: bool = option(True, SWITCH, "keep the projector on the CPU", env="MMPROJ_OFFLOAD")
    image_min_tokens: int | None = option(
        None, IMAGE_TOKENS, "a smaller image is enlarged to this many tokens", env="IMAGE_MIN_TOKENS"
    )
    image_max_tokens: int | None = option(
        None, IMAGE_TOKENS, "a larger image is shrunk to this many tokens", env="IMAGE_MAX_TOKENS"
    )
