"""The engine's memory and scheduling."""

from dataclasses import dataclass

from jinfer.options.declare import MAX_CONTEXT, Group, choice, integer, option

KV_TYPES = ("f32", "f16", "bf16", "q8_0", "q4_0")
KV_TYPE = choice(*KV_TYPES)
MEBIBYTES = integer(0, 1 << 30)


@dataclass(frozen=True)
class EngineOptions(Group):
    """Engine"""

    ctx_size: int | None = option(
        None, integer(0, MAX_CONTEXT), "tokens in the shared pool; 0 is the trained length, and unset as much of that "
        "as fits", "-c", env="CTX_SIZE",
    )  # fmt: skip
    parallel: int = option(4, integer(1, 256), "sequences that run at once", "-np", env="N_PARALLEL")
    ubatch_size: int = option(512, integer(1, 16384), "most tokens in one step", "-ub", env="UBATCH")
    cache_type_k: str = option("f16", KV_TYPE, "type of the cached keys", "-ctk", env="CACHE_TYPE_K")
    cache_type_v: str = option("f16", KV_TYPE, "type of the cached values", "-ctv", env="CACHE_TYPE_V")
    fit_target: int | None = option(
        None, MEBIBYTES, "MiB that the plan leaves free; unset is up to 1024", "-fitt", env="FIT_TARGET"
    )
    fit_ctx: int = option(
        4096, integer(1, MAX_CONTEXT), "the least that an unset context shrinks to", "-fitc", env="FIT_CTX"
    )
    cache_ram: int | None = option(
        None, integer(-1, 1 << 30), "MiB of host memory for displaced prompts; -1 is all that is free, and unset up to "
        "8192", "-cram", env="CACHE_RAM",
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
