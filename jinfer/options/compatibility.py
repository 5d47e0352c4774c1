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
_SPECULATION = "this version cannot decode speculatively yet"
_PICTURES = "this version cannot read pictures yet"
_ROUTER = "there is no router mode; start one server for each model"
_UNPLANNED_DRAFTERS = "draft-eagle3", "draft-dspark", "draft-lilicorr"


def _only(kind: Kind, reason: str, *harmless: str) -> Kind:
    """Values other than the `harmless` ones, which ask for what happens anyway, are refused with the `reason`."""

    def check(value: Any) -> Any:
        if (value := kind.check(value)) not in [kind.check(kind.parse(text)) for text in harmless]:
            raise UnsupportedError(reason)
        return value

    return dataclasses.replace(kind, check=check, wants=" or ".join(harmless) or "left out")


def _check_drafters(value: Any) -> tuple[str, ...]:
    for name in (names := NAMES.check(value)):
        if name in _UNPLANNED_DRAFTERS:
            raise UnsupportedError(f"jinfer has no {name} drafter, whose model it does not implement")
    return names


def _check_shares(value: str) -> tuple[float, ...]:
    shares = tuple(map(float, value.replace("/", ",").split(",")))
    return require(min(shares) >= 0, shares)


def _parse_layers(text: str) -> int:
    return ALL_LAYERS if text in ("auto", "all", "-2") else int(text)


LAYERS = Kind("a count, auto or all", COUNT.check, _parse_layers)
SHARES = Kind("a comma-separated list of ratios", _check_shares)
DRAFTERS = Kind(NAMES.wants, _check_drafters)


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
        (), dataclasses.replace(NAMES, repeats=True), "PATTERN=DEVICE; not yet, unless all is on the CPU", "-ot",
        env="OVERRIDE_TENSOR",
    )  # fmt: skip
    fit: bool = option(True, ON_OFF, "off keeps an unset context at the trained length", "-fit", env="FIT")


def _later(kind: Kind, reason: str, *harmless: str) -> Callable[..., Any]:
    def declare(*aliases: str, env: str | None = None) -> Any:
        return option(None, _only(kind, reason, *harmless), reason, *aliases, env=env)

    return declare


_drafting = _later(COUNT, _SPECULATION)


@dataclass(frozen=True)
class Unsupported(Group):
    """Recognised, but refused unless they ask for nothing"""

    spec_type: str | None = _later(DRAFTERS, _SPECULATION, "none")(env="SPEC_TYPE")
    spec_draft_n_max: int | None = _later(COUNT, _SPECULATION, "0")(env="SPEC_DRAFT_N_MAX")
    spec_draft_n_min: int | None = _later(COUNT, _SPECULATION, "0")(env="SPEC_DRAFT_N_MIN")
    spec_draft_p_min: float | None = _later(number(0, 1), _SPECULATION, "0")("--draft-p-min", env="SPEC_DRAFT_P_MIN")
    spec_draft_model: str | None = _later(TEXT, _SPECULATION)("-md", "--model-draft", env="SPEC_DRAFT_MODEL")
    spec_draft_device: str | None = _later(NAMES, _SPECULATION)("-devd", "--device-draft")
    spec_draft_ngl: int | None = _later(LAYERS, _SPECULATION)(
        "-ngld", "--gpu-layers-draft", "--n-gpu-layers-draft", env="N_GPU_LAYERS_DRAFT"
    )
    spec_ngram_simple_size_n: int | None = _drafting()
    spec_ngram_simple_size_m: int | None = _drafting()
    spec_ngram_simple_min_hits: int | None = _drafting()
    spec_ngram_map_k_size_n: int | None = _drafting()
    spec_ngram_map_k_size_m: int | None = _drafting()
    spec_ngram_map_k_min_hits: int | None = _drafting()
    spec_ngram_map_k4v_size_n: int | None = _drafting()
    spec_ngram_map_k4v_size_m: int | None = _drafting()
    spec_ngram_map_k4v_min_hits: int | None = _drafting()
    spec_ngram_mod_n_match: int | None = _drafting()
    spec_ngram_mod_n_min: int | None = _drafting()
    spec_ngram_mod_n_max: int | None = _drafting()
    draft_max: int | None = _later(COUNT, "llama-server has replaced it with --spec-draft-n-max")()
    draft_min: int | None = _later(COUNT, "llama-server has replaced it with --spec-draft-n-min")()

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
