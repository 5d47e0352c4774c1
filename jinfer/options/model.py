"""The options that choose a model, and how it is loaded."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinfer.errors import RequestError
from jinfer.options.declare import (
    MAX_CONTEXT,
    SWITCH,
    TEXT,
    Kind,
    OptionGroup,
    choice,
    integer,
    number,
    option,
    require,
)


def cache_folder() -> Path:
    """Returns the folder for downloaded models and compiled programs."""
    folder = os.environ.get("JINFER_CACHE")
    if folder:
        return Path(folder).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jinfer"


def _check_overrides(value: Any) -> tuple[tuple[str, Any], ...]:
    if isinstance(value, Mapping):
        pairs = list(value.items())
    else:
        texts = [value] if isinstance(value, str) else value
        # A comma starts another only before a key and a type, so a string may hold commas.
        pairs = [_parse_override(part) for text in texts for part in re.split(r",(?=[^,=]+=\w+:)", text)]
    is_valid = all(isinstance(key, str) and key and isinstance(each, int | float | str) for key, each in pairs)
    return tuple(require(is_valid, dict(pairs).items()))


def _parse_override(text: str) -> tuple[str, Any]:
    key, typed = text.split("=", 1)
    kind, value = typed.split(":", 1)
    if kind == "bool":
        return key, require(value in ("true", "false"), value == "true")
    parsers = {"int": int, "float": float, "str": str}
    return key, parsers[require(kind in parsers, kind)](value)


OVERRIDES = Kind(
    "a comma-separated list of KEY=TYPE:VALUE, with int, float, bool or str", _check_overrides, repeats=True
)
GGUF_NAME = Kind("the name of a .gguf file", lambda value: require(TEXT.check(value).lower().endswith(".gguf"), value))


@dataclass(frozen=True)
class ModelOptions(OptionGroup):
    """Model"""

    model: str | None = option(
        None, TEXT, "a GGUF file (the first part, if split), a folder or a hub name", "-m", env="MODEL"
    )
    hf_repo: str | None = option(None, TEXT, "REPO[:QUANT] on the Hugging Face hub", "-hf", env="HF_REPO")
    hf_file: str | None = option(None, GGUF_NAME, "a file of that repository, in place of QUANT", "-hff", env="HF_FILE")
    offline: bool = option(False, SWITCH, "use only models that are already cached", env="OFFLINE")
    threads: int = option(-1, integer(-1, 4096), "CPU threads; -1 or 0 is one per physical core", "-t", env="THREADS")
    threads_batch: int = option(-1, integer(-1, 4096), "CPU threads in a step with a prefill; -1 or 0 is as -t", "-tb")
    load_mode: str = option(
        "auto", choice("auto", "none", "mmap", "mlock", "mmap+mlock", "dio"), "`mmap` or `auto` maps the weights, "
        "`none` reads them, `dio` reads them with direct I/O, and `mlock` keeps them from being swapped", "-lm",
        env="LOAD_MODE",
    )  # fmt: skip
    mmap: bool = option(True, SWITCH, "the same as `-lm none`", env="MMAP")
    mlock: bool = option(False, SWITCH, "the same as `-lm mlock`", env="MLOCK")
    rope_scaling: str | None = option(
        None, choice("none", "linear", "yarn"), "RoPE scaling, in place of the file's", env="ROPE_SCALING_TYPE"
    )
    rope_scale: float | None = option(None, number(0.001, 1e6), "the factor of RoPE scaling", env="ROPE_SCALE")
    yarn_orig_ctx: int | None = option(
        None, integer(1, MAX_CONTEXT), "the context that YaRN scales from", env="YARN_ORIG_CTX"
    )
    override_kv: tuple[tuple[str, Any], ...] = option((), OVERRIDES, "replaces values in the model's header")

    @property
    def hub_name(self) -> str | None:
        """The name on the hub that `hf_repo` and `hf_file` give together."""
        if not self.hf_file:
            return self.hf_repo
        if not self.hf_repo:
            raise RequestError("hf_file (-hff) names a file of a repository, so it needs hf_repo (-hf)")
        return f"{self.hf_repo.partition(':')[0]}:{self.hf_file}"

    @property
    def effective_load_mode(self) -> str:
        """The load mode, with `auto` settled by its older spellings."""
        if self.load_mode != "auto":
            return self.load_mode
        if self.mlock:
            return "mlock"
        return "mmap" if self.mmap else "none"
