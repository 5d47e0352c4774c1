"""Parses the names of repositories and GGUF files, and chooses a model, drafter or projector by them."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

_REPOSITORY = re.compile(r"(\w[\w.-]{0,95}/\w[\w.-]{0,95})(?::([\w.-]+|.+\.(?i:gguf)))?", re.ASCII)
_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
_LABEL = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d(?:_[A-Z0-9]{1,3})*|BF16|FP?16|FP?32|MXFP4(?:_MOE)?|NVFP4)(?![A-Z0-9])"
)
# Without a request: the usual choice, then its neighbours in size, then the larger ones.
_PREFERRED = ("Q4_K_M", "Q4_K_XL", "Q4_K", "Q4_K_S", "IQ4_XS", "Q4_0", "Q5_K_M", "Q6_K", "Q8_0", "F16", "BF16")

_PREFERRED_PROJECTORS = ("F16", "BF16", "Q8_0", "F32")
_SIDECARS = "mtp", "dflash", "eagle3", "dspark"  # the kinds of drafter that llama-server knows by their files' names


@dataclass(frozen=True)
class Variant:
    """One model among a list of files. `label` is its quantization, or failing that its name."""

    label: str
    parts: tuple[str, ...]


def split_name(name: str) -> tuple[str, str | None] | None:
    """Splits OWNER/NAME[:QUANT] into the repository and the quantization. Any other form gives None."""
    match = _REPOSITORY.fullmatch(name)
    return (match[1], match[2]) if match else None


def is_safe(name: str) -> bool:
    """Whether a name from the hub stays inside the folder that it is joined to, and clear of hidden files."""
    return name.isprintable() and "\\" not in name and all(part and part[0] != "." for part in name.split("/"))


def variants(names: Iterable[str]) -> list[Variant]:
    """Lists the models among the files, plainest name first. Projectors and importance matrices are left out."""
    found: dict[tuple[str, ...], Variant] = {}
    for name in sorted(names, key=lambda name: (name.count("/"), len(name), name)):
        if not name.lower().endswith(".gguf") or _is_projector(name):
            continue
        stem = name[: -len(".gguf")]
        parts: tuple[str, ...] = (name,)
        split = _PART.fullmatch(name)
        if split and int(split[2]):
            stem = split[1]
            parts = tuple(f"{stem}-{index + 1:05d}-of-{split[2]}.gguf" for index in range(int(split[2])))
        labels = _LABEL.findall(stem.upper())
        if labels or "imatrix" not in stem.lower():
            found.setdefault(parts, Variant(labels[-1] if labels else PurePosixPath(stem).name, parts))
    return list(found.values())


def whole_models(among: list[Variant]) -> list[Variant]:
    """Leaves out the sidecars, which are the drafters beside the models, unless there is nothing else."""
    models = [each for each in among if not any(_is_sidecar(each, kind) for kind in _SIDECARS)]
    return models or among


def choose(among: list[Variant], quant: str | None) -> Variant | None:
    """Chooses the variant with that label, file name or path. Unsloth's UD- prefix is optional."""
    models = whole_models(among)
    names = [(model.label, model) for model in models]
    names += [(PurePosixPath(variant.parts[0]).name, variant) for variant in among]
    names += [(variant.parts[0], variant) for variant in among]
    quants = (quant.upper(),) if quant else _PREFERRED
    for wanted in quants:
        for spelling in (wanted, f"UD-{wanted}"):
            for name, variant in names:
                if spelling == name.upper():
                    return variant
    return models[0] if models and not quant else None


def choose_sidecar(among: list[Variant], kinds: Iterable[str], quant: str | None) -> Variant | None:
    """Chooses a drafter, of the first of the kinds that there is. A `quant` that names a file asks for none.

    As in llama-server, it lies in the model's folder or above it, and is of the type `quant`, or else nearest in bits.
    """
    if quant and quant.lower().endswith(".gguf"):
        return None
    model = choose(among, quant)
    folders = PurePosixPath(model.parts[0] if model else "model").parents
    model_label = model.label if model else ""
    label = (quant or model_label).upper()

    def distance(sidecar: Variant) -> tuple[int, bool, int]:
        depth = folders.index(PurePosixPath(sidecar.parts[0]).parent)
        return depth, sidecar.label != label, abs(_bits(sidecar.label) - _bits(label))

    nearby = [each for each in among if PurePosixPath(each.parts[0]).parent in folders]
    for kind in kinds:
        sidecars = [each for each in nearby if _is_sidecar(each, kind)]
        if sidecars:
            return min(sidecars, key=distance)
    return None


def choose_projector(names: Iterable[str], model: Variant) -> str | None:
    """Chooses the projector nearest to the model's folder; of several, that of its type, or else one of 16 bits."""
    folders = PurePosixPath(model.parts[0]).parents
    types = [model.label, *_PREFERRED_PROJECTORS]

    def distance(name: str) -> tuple[int, int, str]:
        labels = _LABEL.findall(name.upper())
        label = labels[-1] if labels else ""
        return _rank(PurePosixPath(name).parent, folders), _rank(label, types), name

    projectors = [name for name in names if name.lower().endswith(".gguf") and _is_projector(name)]
    return min(projectors, key=distance, default=None)


def _rank(item: object, preferred: Sequence[object]) -> int:
    return preferred.index(item) if item in preferred else len(preferred)


def _is_sidecar(variant: Variant, kind: str) -> bool:
    """Whether a file is named as a drafter of this kind."""
    # Past a name's start only lower case counts, since Model-MTP-Q4_0.gguf is a whole model with an MTP block.
    name = PurePosixPath(variant.parts[0]).name
    return name.lower().startswith(f"{kind}-") or f"{kind}-" in name


def _bits(label: str) -> int:
    digits = re.search(r"\d{1,2}", label)
    return int(digits[0]) if digits else 0


def _is_projector(name: str) -> bool:
    return "mmproj" in name.lower()
