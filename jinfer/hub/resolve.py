"""Turns what a user calls a model into a local file."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from jinfer.errors import HubDownError, ModelError
from jinfer.hub.names import choose, choose_projector, choose_sidecar, split_name, variants, whole_models
from jinfer.hub.store import (
    NotCached,
    Snapshot,
    cached_snapshots,
    converted_folder,
    converted_projector,
    newest_snapshot,
    snapshots_elsewhere,
)
from jinfer.hub.targets import DEFAULT_TYPE, TYPES

log = logging.getLogger(__name__)

_OPTIONAL_FILES = (
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    "model.safetensors.index.json",
)
# Earlier versions did not fetch these, and what they cached must stay complete without them.
_PROCESSOR_FILES = "chat_template.json", "preprocessor_config.json", "processor_config.json"


def resolve(
    model: str | os.PathLike[str] | None = None,
    hf_repo: str | None = None,
    *,
    offline: bool = False,
    sidecars: Sequence[str] = (),
) -> Path:
    """Returns the GGUF file, or its first part, for a file, a folder or OWNER/NAME[:QUANT]. It is fetched if need be.

    A repository gives its drafter of one of the kinds `sidecars` in place of its model, if it has one.
    """
    if bool(model) == bool(hf_repo):
        raise ModelError("name one model: either a file or folder (-m), or a repository on the hub (-hf)")
    name = os.fspath(model or hf_repo or "")
    with _accessing(name):
        path = _local(name) if model else None
        if path:
            return _in_folder(path) if path.is_dir() else path
        parts = split_name(name)
        if not parts:
            raise ModelError(f"{name!r} is not a name on the hub, which has the form OWNER/NAME[:QUANT]")
        repository, quant = parts
        return _from_hub(name, repository, offline, lambda snapshot: _model(snapshot, quant, sidecars))


def resolve_projector(
    model: str | os.PathLike[str] | None = None, hf_repo: str | None = None, *, offline: bool = False
) -> Path | None:
    """Returns the projector of the model that `resolve` gives: a repository's, or one converted from a checkpoint.

    The model runs without it, so a failure to get it is only a warning.
    """
    path = resolve(model, hf_repo, offline=offline)
    name = os.fspath(model or hf_repo or "")
    try:
        with _accessing(name):
            local = _local(name) if model else None
            if local:
                is_converted = local.is_dir() and path.parent != local
                return converted_projector(local, path, DEFAULT_TYPE) if is_converted else None
            repository, quant = split_name(name) or (name, None)
            return _projector(_snapshot_with(path, repository), quant, path, offline)
    except ModelError as error:
        log.warning("images are off, for want of the model's projector: %s", error)
        return None


def resolve_sidecar(
    model: str | os.PathLike[str] | None, hf_repo: str | None, kinds: Sequence[str], *, offline: bool = False
) -> Path | None:
    """Returns the drafter of one of these kinds that lies beside a repository's model, if there is one."""
    name = os.fspath(model or hf_repo or "")
    with _accessing(name):
        if model and _local(name):
            return None
        repository, quant = split_name(name) or (name, None)
        snapshot = _snapshot_with(resolve(model, hf_repo, offline=offline), repository)
        gguf_models = variants(snapshot.names)
        chosen = choose(gguf_models, quant)
        sidecar = choose_sidecar(gguf_models, kinds, chosen.label) if chosen else None
        if sidecar is None or sidecar == chosen:
            return None
        return _beside_the_model(snapshot, sidecar.parts, offline)


def source_folder(source: str, *, offline: bool = False) -> Path:
    """Returns the folder that holds a checkpoint: a local one as it is, or the download of OWNER/NAME."""
    with _accessing(source):
        path = _local(source)
        if path:
            if not path.is_dir():
                raise ModelError(f"{path}: not a folder; name the one that holds config.json and the safetensors")
            return path
        if ":" in source:
            raise ModelError(f"{source}: a checkpoint is named without :QUANT; choose the type with --type")
        return _from_hub(source, source, offline, _checkpoint)


@contextmanager
def _accessing(name: str) -> Iterator[None]:
    """Reports a failure of the file system in one line."""
    try:
        yield
    except OSError as error:
        raise ModelError(f"{error.filename or name}: {error.strerror or error}") from None


def _local(name: str) -> Path | None:
    """Returns the path that `name` is, or None if it can only be a name on the hub."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises on an unknown user)
    if name and path.exists():
        return path
    parts = split_name(name)
    if not parts or parts[0].lower().endswith(".gguf"):
        raise ModelError(f"{name}: no such file or folder")
    return None


def _in_folder(folder: Path) -> Path:
    names = [path.name for path in folder.iterdir() if not path.name.startswith(".")]
    models = [variant.parts[0] for variant in whole_models(variants(names))]
    if len(models) > 1:
        raise ModelError(f"{folder}: it holds several models; name one of {', '.join(sorted(models))}")
    if models:
        return folder / models[0]
    if not _safetensors(names):
        raise ModelError(f"{folder}: it holds neither a GGUF model nor safetensors")
    return converted_folder(folder)


def _from_hub(name: str, repository: str, offline: bool, find: Callable[[Snapshot], Path]) -> Path:
    """Applies `find` to the cache, then to the hub, and if that is out of reach to other programs' caches.

    A file in another program's cache is linked by the download. Without the hub, it is used where it lies.
    """
    path = _find_in(cached_snapshots(repository), find)
    if path:
        return path
    reason = _offline_reason(offline)
    if reason:
        failure = ModelError(f"{name} is not cached, and {reason}")
    else:
        try:
            return find(newest_snapshot(repository))
        except HubDownError as error:
            failure = error
    path = _find_in(snapshots_elsewhere(repository), find)
    if path:
        return path
    raise failure


def _find_in(snapshots: list[Snapshot], find: Callable[[Snapshot], Path]) -> Path | None:
    for snapshot in snapshots:
        with suppress(NotCached):
            return find(snapshot)
    return None


def _snapshot_with(path: Path, repository: str) -> Snapshot:
    snapshots = [*cached_snapshots(repository), *snapshots_elsewhere(repository)]
    return next(each for each in snapshots if (each.elsewhere or each.folder) in path.parents)


def _beside_the_model(snapshot: Snapshot, parts: Sequence[str], offline: bool) -> Path:
    """Returns a file from the same commit as the model, which may have been cached without it."""
    if snapshot.lacks(parts):
        for other in snapshots_elsewhere(snapshot.repository):
            if other.commit == snapshot.commit and not other.lacks(parts):
                return other.files / parts[0]
        reason = _offline_reason(offline)
        if reason:
            raise ModelError(f"{snapshot.repository}/{parts[0]} is not cached, and {reason}")
        replace(snapshot, online=True).fetch(parts)
    return snapshot.files / parts[0]


def _offline_reason(offline: bool) -> str | None:
    # The variables are read as huggingface_hub reads them, which is too slow to import for this.
    variable = os.environ.get("HF_HUB_OFFLINE") or os.environ.get("TRANSFORMERS_OFFLINE", "")
    if offline:
        return "offline mode is on"
    return "HF_HUB_OFFLINE is set" if variable.upper() in ("1", "ON", "YES", "TRUE") else None


def _model(snapshot: Snapshot, quant: str | None, sidecars: Sequence[str]) -> Path:
    """Returns one of the snapshot's GGUF models, or else the conversion of its safetensors."""
    gguf_models = variants(snapshot.names)
    variant = choose_sidecar(gguf_models, sidecars, quant) or choose(gguf_models, quant)
    if variant:
        snapshot.fetch(variant.parts)
        return snapshot.files / variant.parts[0]
    types = TYPES if _safetensors(snapshot.names) else ()
    type = (quant or DEFAULT_TYPE).lower()
    if type in types:
        return snapshot.converted(type, lambda: _checkpoint(snapshot))
    labels = sorted({variant.label for variant in whole_models(gguf_models)} | {type.upper() for type in types})
    if labels:
        raise snapshot.refusal(f"it has no {quant}, only {', '.join(labels)}")
    raise snapshot.refusal("it holds neither a GGUF model nor safetensors")


def _projector(snapshot: Snapshot, quant: str | None, model: Path, offline: bool) -> Path | None:
    """Returns the projector from the same commit as the model."""
    variant = choose(variants(snapshot.names), quant)
    if not variant:
        return converted_projector(snapshot.files, model, (quant or DEFAULT_TYPE).lower())
    name = choose_projector(snapshot.names, variant)
    if not name:
        return None
    return _beside_the_model(snapshot, [name], offline)


def _checkpoint(snapshot: Snapshot) -> Path:
    """Downloads the files that a conversion needs, and returns their folder."""
    from jinfer.hub.checkpoint import HFConfig, weight_files
    from jinfer.hub.convert import describe

    candidates = _safetensors(snapshot.names)
    if not candidates:
        raise snapshot.refusal("it holds no safetensors to convert")
    patterns = _OPTIONAL_FILES + _PROCESSOR_FILES if snapshot.online else _OPTIONAL_FILES
    optional = [name for name in snapshot.names if any(fnmatchcase(name, pattern) for pattern in patterns)]
    snapshot.fetch(["config.json", "tokenizer.json", *optional])
    weights = weight_files(snapshot.files, candidates)
    if snapshot.online and snapshot.lacks(weights):
        describe(HFConfig.read(snapshot.files / "config.json"))  # refuses before the gigabytes, not after
    snapshot.fetch(weights)
    return snapshot.files


def _safetensors(names: list[str]) -> list[str]:
    return [name for name in names if name.endswith(".safetensors") and "/" not in name]
