"""Reads the names of repositories and of GGUF files."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import PurePosixPath

_REPOSITORY = re.compile(r"(\w[\w.-]{0,95}/\w[\w.-]{0,95})(?::([\w.-]+))?", re.ASCII)
_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
_LABEL = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d(?:_[A-Z0-9]{1,3})*|BF16|FP?16|FP?32|MXFP4(?:_MOE)?|NVFP4)(?![A-Z0-9])"
)
# Without a request: the usual choice, then its neighbours in size, then the larger ones.
_PREFERRED = ("Q4_K_M", "Q4_K_XL", "Q4_K", "Q4_K_S", "IQ4_XS", "Q4_0", "Q5_K_M", "Q6_K", "Q8_0", "F16", "BF16")

_PREFERRED_PROJECTORS = ("F16", "BF16", "Q8_0", "F32")


@dataclass(frozen=True)
class Variant:
    """One model among a list of files. `label` is its quantization, or failing that its name."""

    label: str
    parts: tuple[str, ...]


def split_name(name: str) -> tuple[str, str | None] | None:
    """The repository and the quantization in OWNER/NAME[:QUANT], or None if `name` is not of that form."""
    match = _REPOSITORY.fullmatch(name)
    return (match[1], match[2]) if match else None


def is_safe(name: str) -> bool:
    """Whether a name from the hub stays inside the folder that it is joined to, and clear of hidden files."""
    return name.isprintable() and "\\" not in name and all(part and part[0] != "." for part in name.split("/"))


def variants(names: Iterable[str]) -> list[Variant]:
    """The models among the files, plainest name first. Projectors and importance matrices are left out."""
    found: dict[tuple[str, ...], Variant] = {}
    for name in sorted(names, key=lambda name: (name.count("/"), len(name), name)):
        if not name.lower().endswith(".gguf") or _is_projector(name):
            continue
        stem = name[: -len(".gguf")]
        parts: tuple[str, ...] = (name,)
        if (split := _PART.fullmatch(name)) and (count := int(split[2])):
            stem, parts = split[1], tuple(f"{split[1]}-{i + 1:05d}-of-{split[2]}.gguf" for i in range(count))
        labels = _LABEL.findall(stem.upper())
        if labels or "imatrix" not in stem.lower():
            found.setdefault(parts, Variant(labels[-1] if labels else PurePosixPath(stem).name, parts))
    return list(found.values())


def whole_models(among: list[Variant]) -> list[Variant]:
    """Without the MTP sidecars that lie beside them, unless there is nothing else."""
    return [each for each in among if not PurePosixPath(each.parts[0]).name.lower().startswith("mtp-")] or among


def choose(among: list[Variant], quant: str | None) -> Variant | None:
    """The variant with exactly that label, Unsloth's UD- prefix being optional, or with that file name."""
    names = [(PurePosixPath(variant.parts[0]).name, variant) for variant in among]
    models = whole_models(among)
    for wanted in [quant.upper()] if quant else _PREFERRED:
        for spelling in (wanted, f"UD-{wanted}"):
            for name, variant in [(model.label, model) for model in models] + names:
                if spelling == name.upper():
                    return variant
    return models[0] if models and not quant else None


def choose_projector(names: Iterable[str], model: Variant) -> str | None:
    """The nearest to the model's folder; and of those, the one of its own type, or else one of 16 bits."""
    folders, types = PurePosixPath(model.parts[0]).parents, [model.label, *_PREFERRED_PROJECTORS]

    def distance(name: str) -> tuple[int, int, str]:
        label, folder = ["", *_LABEL.findall(name.upper())][-1], PurePosixPath(name).parent
        return [*folders, folder].index(folder), [*types, label].index(label), name

    return min(
        (name for name in names if name.lower().endswith(".gguf") and _is_projector(name)), key=distance, default=None
    )


def _is_projector(name: str) -> bool:
    return "mmproj" in name.lower()
