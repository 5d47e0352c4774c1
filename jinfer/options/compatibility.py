"""The rest of llama-server's flags: a start script either gets what it asks for, or one line that says why not."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jinfer.options.declare import (
    MAX_CONTEXT,
    NAMES,
    ON_OFF,
    ON_OFF_AUTO,
    SWITCH,
    TEXT,
    Group,
    Kind,
    UnsupportedError,
    choice,
    integer,
    number,
    option,
    require,
)

ALL_LAYERS = -1
COUNT = integer(-1, MAX_CONTEXT)
_PICTURES = "this version cannot read pictures yet"
_OWN_TEXT = "n-grams come only from the request's own text"
_ROUTER = "there is no router mode; start one server for each model"


def _only(kind: Kind, reason: str, *harmless: str) -> Kind:
    """Values other than the `harmless` ones, which ask for what happens anyway, are refused with the `reason`."""

    def check(value: Any) -> Any:
        if (value := kind.check(value)) not in [kind.check(kind.parse(text)) for text in harmless]:
            raise UnsupportedError(reason)
        return value

    return dataclasses.replace(kind, check=check, wants=" or ".join(harmless) or "left out")


def _check_shares(value: str) -> tuple[float, ...]:
    shares = tuple(map(float, value.replace("/", ",").split(",")))
    return require(min(shares) >= 0, shares)


def _parse_layers(text: str) -> int:
    return ALL_LAYERS if text in ("auto", "all", "-2") else int(text)


LAYERS = Kind("a count, auto or all", COUNT.check, _parse_layers)
SHARES = Kind("a comma-separated list of ratios", _check_shares)
PATTERNS = dataclasses.replace(NAMES, repeats=True)


@dataclass(frozen=True)
class DeviceOptions(Group):
    """Devices"""

    device: tuple[str, ...] = option(
        (), NAMES, "the first accelerator, such as CUDA0; CPU or none is the CPU", "-dev", env="DEVICE"
    )
    list_devices: bool = option(False, SWITCH, "print the devices and end")
    n_gpu_layers: int = option(
        ALL_LAYERS, LAYERS, "layers on the accelerator: all or 0, as yet", "-ngl", "--gpu-layers", env="N_GPU_LAYERS"
    )
    split_mode: str = option(
        "none", choice("none", "layer", "row", "tensor"), "a model cannot be split yet, so all but none need a single "
        "device", "-sm", env="SPLIT_MODE",
    )  # fmt: skip
    tensor_split: tuple[float, ...] = option(
        (), SHARES, "each device's share; only the first can have one yet", "-ts", env="TENSOR_SPLIT"
    )
    main_gpu: int = option(0, COUNT, "the accelerator to use; only 0 as yet", "-mg", env="MAIN_GPU")
    cpu_moe: bool = option(False, SWITCH, "experts in host memory; not yet with an accelerator", "-cmoe", env="CPU_MOE")
    n_cpu_moe: int = option(0, COUNT, "the same, for the first so many layers", "-ncmoe", env="N_CPU_MOE")
    override_tensor: tuple[str, ...] = option(
        (), PATTERNS, "PATTERN=DEVICE; not yet, unless all is on the CPU", "-ot", env="OVERRIDE_TENSOR"
    )
    fit: bool = option(True, ON_OFF, "off keeps an unset context at the trained length", "-fit", env="FIT")
    spec_draft_device: tuple[str, ...] = option(
        (), NAMES, "a drafter's device, which must be the model's", "-devd", "--device-draft"
    )
    spec_draft_ngl: int = option(
        ALL_LAYERS, LAYERS, "a drafter's layers on the accelerator: all, if the model is there", "-ngld",
        "--gpu-layers-draft", "--n-gpu-layers-draft", env="N_GPU_LAYERS_DRAFT",
    )  # fmt: skip
    spec_draft_cpu_moe: bool = option(
        False, SWITCH, "as -cmoe, for a drafter", "-cmoed", "--cpu-moe-draft", env="SPEC_DRAFT_CPU_MOE"
    )
    spec_draft_n_cpu_moe: int = option(
        0, COUNT, "as -ncmoe, for a drafter", "-ncmoed", "--spec-draft-ncmoe", "--n-cpu-moe-draft",
        env="SPEC_DRAFT_N_CPU_MOE",
    )  # fmt: skip
    spec_draft_override_tensor: tuple[str, ...] = option(
        (), PATTERNS, "as -ot, for a drafter", "-otd", "--override-tensor-draft"
    )


def _later(kind: Kind, reason: str, *harmless: str) -> Callable[..., Any]:
    def declare(*aliases: str, env: str | None = None) -> Any:
        return option(None, _only(kind, reason, *harmless), reason, *aliases, env=env)

    return declare


@dataclass(frozen=True)
class Unsupported(Group):
    """Recognised, but refused unless they ask for nothing"""

    draft_max: int | None = _later(COUNT, "llama-server has replaced it with --spec-draft-n-max")(
        "--draft", "--draft-n"
    )
    draft_min: int | None = _later(COUNT, "llama-server has replaced it with --spec-draft-n-min")("--draft-n-min")

    mmproj: str | None = _later(TEXT, _PICTURES)("-mm", env="MMPROJ")
    mmproj_auto: bool = option(True, SWITCH, "no projector is picked up in any case", "--no-mmproj", env="MMPROJ_AUTO")
    mmproj_offload: bool = option(True, SWITCH, "no projector is on an accelerator in any case", env="MMPROJ_OFFLOAD")
    image_min_tokens: int | None = _later(COUNT, _PICTURES, "-1")(env="IMAGE_MIN_TOKENS")
    image_max_tokens: int | None = _later(COUNT, _PICTURES, "-1")(env="IMAGE_MAX_TOKENS")
    lazy_mode: bool | None = _later(
        ON_OFF_AUTO, "this version cannot read look-up tensors on demand yet", "auto", "off"
    )("-lzm", env="LAZY_MODE")

    sleep_idle_seconds: int | None = _later(COUNT, "this version cannot sleep yet", "-1")()
    slot_save_path: str | None = _later(TEXT, "this version cannot save conversations yet")(env="SLOT_SAVE_PATH")
    context_shift: bool | None = _later(
        SWITCH, "dropping old tokens changes replies unseen, and recurrent state cannot be shifted; raise -c", "off"
    )(env="CONTEXT_SHIFT")
    models_dir: str | None = _later(TEXT, _ROUTER)(env="MODELS_DIR")
    models_preset: str | None = _later(TEXT, _ROUTER)(env="MODELS_PRESET")
    models_max: int | None = _later(COUNT, _ROUTER)(env="MODELS_MAX")


@dataclass(frozen=True)
class Noted(Group):
    """Noted in the log, with no effect"""

    flash_attn: bool | None = option(None, ON_OFF_AUTO, "attention is always fused", "-fa", env="FLASH_ATTN")
    jinja: bool | None = option(None, SWITCH, "templates are always Jinja", env="JINJA")
    cache_reuse: int | None = option(
        None, COUNT, "only prefixes are reused, which keeps replies exact", env="CACHE_REUSE"
    )
    slot_prompt_similarity: float | None = option(None, number(0, 1), "all slots share one prefix cache", "-sps")
    ui: bool | None = option(None, SWITCH, "there is no web page", "--webui", "--no-webui", "--no-ui", env="UI")
    spec_draft_sampling: str | None = option(
        None, choice("greedy", "probabilistic"), "drafts are always drawn with the request's own sampler and noise"
    )
    spec_draft_p_split: float | None = option(
        None, number(0, 1), "a draft never branches", "--draft-p-split", env="SPEC_DRAFT_P_SPLIT"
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
