"""The flags of llama-server that jinfer refuses or ignores. Each says why in one line."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from jinfer.options.declare import (
    MAX_CONTEXT,
    ON_OFF_AUTO,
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

COUNT = integer(-1, MAX_CONTEXT)
_OWN_TEXT = "n-grams come only from the request's own text"
_ROUTER = "there is no router mode; start one server for each model"


def _refused(kind: Kind, reason: str, *aliases: str, env: str, harmless: str | None = None) -> Any:
    """Declares an option that is refused with `reason`. The `harmless` value, which asks for nothing, is accepted."""

    def check(value: Any) -> Any:
        value = kind.check(value)
        if harmless is None or value != kind.check(kind.parse(harmless)):
            raise UnsupportedError(reason)
        return value

    return option(None, dataclasses.replace(kind, check=check, wants=harmless or "left out"), reason, *aliases, env=env)


@dataclass(frozen=True)
class UnsupportedOptions(OptionGroup):
    """Recognised, but refused unless they ask for nothing"""

    draft_max: int | None = _refused(
        COUNT, "llama-server has replaced it with --spec-draft-n-max", "--draft", "--draft-n", env="DRAFT_MAX"
    )
    draft_min: int | None = _refused(
        COUNT, "llama-server has replaced it with --spec-draft-n-min", "--draft-n-min", env="DRAFT_MIN"
    )
    context_shift: bool | None = _refused(
        SWITCH, "dropping old tokens changes replies unseen, and recurrent state cannot be shifted; raise -c",
        env="CONTEXT_SHIFT", harmless="off",
    )  # fmt: skip
    models_dir: str | None = _refused(TEXT, _ROUTER, env="MODELS_DIR")
    models_preset: str | None = _refused(TEXT, _ROUTER, env="MODELS_PRESET")
    models_max: int | None = _refused(COUNT, _ROUTER, env="MODELS_MAX")


@dataclass(frozen=True)
class IgnoredOptions(OptionGroup):
    """Noted in the log, with no effect"""

    flash_attn: bool | None = option(None, ON_OFF_AUTO, "attention is always fused", "-fa", env="FLASH_ATTN")
    jinja: bool | None = option(None, SWITCH, "templates are always Jinja", env="JINJA")
    cache_reuse: int | None = option(
        None, COUNT, "only prefixes are reused, which keeps replies exact", env="CACHE_REUSE"
    )
    slot_prompt_similarity: float | None = option(None, number(0, 1), "all slots share one prefix cache", "-sps")
    lazy_mode: bool | None = option(
        None, ON_OFF_AUTO, "an n-gram embedding table is always read from the file by rows", "-lzm", env="LAZY_MODE"
    )
    cont_batching: bool | None = option(None, SWITCH, "continuous batching is always on", "-cb", env="CONT_BATCHING")
    backend_sampling: bool | None = option(
        None, SWITCH, "sampling always runs on the model's device", "-bs", env="BACKEND_SAMPLING"
    )
    cache_idle_slots: bool | None = option(
        None, SWITCH, "an idle slot's tokens are always in the prefix cache", env="CACHE_IDLE_SLOTS"
    )
    swa_full: bool | None = option(None, SWITCH, "the KV cache always holds every token", env="SWA_FULL")
    ui: bool | None = option(None, SWITCH, "there is no web page", "--webui", "--no-webui", "--no-ui", env="UI")
    spec_draft_sampling: str | None = option(
        None, choice("greedy", "probabilistic"), "drafts are always sampled with the request's own sampler and noise",
        env="SPEC_DRAFT_SAMPLING",
    )  # fmt: skip
    spec_draft_p_split: float | None = option(
        None, number(0, 1), "a draft never branches", "--draft-p-split", env="SPEC_DRAFT_P_SPLIT"
    )
    spec_draft_n_ubatch: int | None = option(
        None, COUNT, "a drafter has no batch size of its own", env="SPEC_DRAFT_N_UBATCH"
    )
    spec_draft_threads: int | None = option(None, COUNT, "a drafter runs on -t threads", "-td", "--threads-draft")
    spec_draft_threads_batch: int | None = option(
        None, COUNT, "a drafter prefills on -tb threads", "-tbd", "--threads-batch-draft"
    )
    spec_draft_type_k: str | None = option(
        None, TEXT, "a drafter's keys have the type of -ctk", "-ctkd", "--cache-type-k-draft",
        env="SPEC_DRAFT_CACHE_TYPE_K",
    )  # fmt: skip
    spec_draft_type_v: str | None = option(
        None, TEXT, "a drafter's values have the type of -ctv", "-ctvd", "--cache-type-v-draft",
        env="SPEC_DRAFT_CACHE_TYPE_V",
    )  # fmt: skip
    lookup_cache_static: str | None = option(None, TEXT, _OWN_TEXT, "-lcs")
    lookup_cache_dynamic: str | None = option(None, TEXT, _OWN_TEXT, "-lcd")
