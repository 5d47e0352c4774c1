"""The rest of llama-server's flags: a start script either gets what it asks for, or one line that says why not."""

import dataclasses
from collections.abc import Callable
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


def _only(kind: Kind, reason: str, *harmless: str) -> Kind:
    """Values other than the `harmless` ones, which ask for what happens anyway, are refused with the `reason`."""

    def check(value: Any) -> Any:
        if (value := kind.check(value)) not in [kind.check(kind.parse(text)) for text in harmless]:
            raise UnsupportedError(reason)
        return value

    return dataclasses.replace(kind, check=check, wants=" or ".join(harmless) or "left out")


def _later(kind: Kind, reason: str, *harmless: str) -> Callable[..., Any]:
    def declare(*aliases: str, env: str | None = None) -> Any:
        return option(None, _only(kind, reason, *harmless), reason, *aliases, env=env)

    return declare


@dataclass(frozen=True)
class UnsupportedOptions(OptionGroup):
    """Recognised, but refused unless they ask for nothing"""

    draft_max: int | None = _later(COUNT, "llama-server has replaced it with --spec-draft-n-max")(
        "--draft", "--draft-n", env="DRAFT_MAX"
    )
    draft_min: int | None = _later(COUNT, "llama-server has replaced it with --spec-draft-n-min")(
        "--draft-n-min", env="DRAFT_MIN"
    )

    context_shift: bool | None = _later(
        SWITCH, "dropping old tokens changes replies unseen, and recurrent state cannot be shifted; raise -c", "off"
    )(env="CONTEXT_SHIFT")
    models_dir: str | None = _later(TEXT, _ROUTER)(env="MODELS_DIR")
    models_preset: str | None = _later(TEXT, _ROUTER)(env="MODELS_PRESET")
    models_max: int | None = _later(COUNT, _ROUTER)(env="MODELS_MAX")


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
        None, ON_OFF_AUTO, "a table of n-grams is always read from the file by rows", "-lzm", env="LAZY_MODE"
    )
    cont_batching: bool | None = option(None, SWITCH, "batching is always continuous", "-cb", env="CONT_BATCHING")
    backend_sampling: bool | None = option(
        None, SWITCH, "sampling always runs on the model's device", "-bs", env="BACKEND_SAMPLING"
    )
    cache_idle_slots: bool | None = option(
        None, SWITCH, "an idle slot's tokens are always in the prefix cache", env="CACHE_IDLE_SLOTS"
    )
    swa_full: bool | None = option(None, SWITCH, "the KV cache always holds every token", env="SWA_FULL")
    ui: bool | None = option(None, SWITCH, "there is no web page", "--webui", "--no-webui", "--no-ui", env="UI")
    spec_draft_sampling: str | None = option(
        None, choice("greedy", "probabilistic"), "drafts are always drawn with the request's own sampler and noise",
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
        None, COUNT, "a drafter reads prompts on -tb threads", "-tbd", "--threads-batch-draft"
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
