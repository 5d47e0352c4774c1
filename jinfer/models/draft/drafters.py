"""Chooses the drafters that have weights, and refuses those made for another model, from the headers alone."""

import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from jinfer.errors import RequestError
from jinfer.models.arch.registry import is_dflash, model_spec, read_spec
from jinfer.models.config import Config
from jinfer.models.draft import dflash, mtp
from jinfer.models.specs import ModelSpec, NetworkSpec
from jinfer.models.tensors import TensorSpec, tensors_in
from jinfer.weights.header import Header

SIMPLE = "draft-simple"
MTP = "draft-mtp"
DFLASH = "draft-dflash"
DFLASH2 = "draft-dflash2"
MAX_PADDING = 128  # entries by which a draft model's vocabulary may differ from the target's

_KINDS = {SIMPLE: SIMPLE, MTP: MTP, DFLASH: DFLASH, DFLASH2: DFLASH}  # by --spec-type, in the order of their priority
_NOUNS = {SIMPLE: "a whole model", MTP: "an MTP sidecar", DFLASH: "a DFlash drafter"}


@dataclass(frozen=True, eq=False)
class DraftFile:
    """A drafter with weights, before they are loaded."""

    kind: str
    spec: NetworkSpec = field(repr=False)
    target: ModelSpec = field(repr=False)
    taps: tuple[int, ...] = ()  # the target's residuals that it reads: i is the one after i layers
    longest: int | None = None  # of its drafts

    @property
    def header(self) -> Header:
        return self.spec.header

    @property
    def config(self) -> Config:
        return self.spec.config

    @cached_property
    def borrowed(self) -> list[TensorSpec]:
        """The tensors of the target's embedding and LM head that a draft head uses."""
        if self.kind == SIMPLE:
            return []
        offered = tensors_in([self.target.embedding_tensor(), self.target.head_tensors()])
        return [tensor for tensor in tensors_in(self.spec.tensors()) if tensor in offered]

    @cached_property
    def tensors(self) -> list[TensorSpec]:
        """The tensors that are loaded only for this drafter."""
        return [tensor for tensor in tensors_in(self.spec.tensors()) if tensor not in self.borrowed]


def choose_drafters(header: Header, draft: Header | None, types: tuple[str, ...] | None) -> tuple[DraftFile, ...]:
    """Gives the drafters for -m, -md and --spec-type, by priority. The default is that of -md, or else embedded MTP."""
    target = model_spec(header)
    available = {}
    if target.has_mtp_block:
        available[MTP] = _mtp_file(target, target)
    file = None if draft is None else _read_drafter(draft, target)
    if types is None:
        return (file,) if file else tuple(available.values())

    if file:
        if file.kind not in map(_KINDS.get, types):
            given = ",".join(types) or "none"
            raise file.header.error(f"{_NOUNS[file.kind]}, which --spec-type {given} does not use; add {file.kind}")
        available[file.kind] = file
    chosen = {}
    for name, kind in _KINDS.items():
        if name not in types:
            continue
        if name == MTP and MTP not in available:
            raise header.error(f"it has no MTP block for {MTP}; use a file that has one, or give a sidecar with -md")
        if kind not in available:
            given = f", but {file.header.path} is {_NOUNS[file.kind]}" if file else ""
            raise RequestError(f"--spec-type {name} needs {_NOUNS[kind]} as -md{given}")
        spec = available[kind].spec
        if name == DFLASH2 and isinstance(spec, dflash.DFlashSpec) and not spec.sizes.dflash2:
            raise spec.header.error(f"a first-generation DFlash drafter, so use {DFLASH} in place of {DFLASH2}")
        chosen[kind] = available[kind]
    return tuple(chosen.values())


def sidecar_kinds(types: tuple[str, ...] | None, target: Header | None = None) -> list[str]:
    """Gives the kinds of drafter to look for in a repository. A `target` with its own MTP block needs no other."""
    wanted = {MTP, DFLASH} if types is None else {_KINDS.get(name) for name in types}
    if MTP in wanted and target and model_spec(target).has_mtp_block:
        wanted.remove(MTP)
    return [kind.removeprefix("draft-") for kind in (MTP, DFLASH) if kind in wanted]


def _read_drafter(header: Header, target: ModelSpec) -> DraftFile:
    if is_dflash(header):
        head = dflash.read_spec(header, target)
        differences = _differences(head.config, target.config, ["width", "vocabulary"])
        if not all(0 <= tap <= target.config.layers for tap in head.sizes.taps):
            differences.append(f"tapped layers {list(head.sizes.taps)} against {target.config.layers} layers")
        _refuse_differences(header, target.header, differences)
        return DraftFile(DFLASH, head, target, taps=head.sizes.taps, longest=head.sizes.block - 1)
    spec = read_spec(header)
    if spec.is_mtp_sidecar:
        _refuse_differences(header, target.header, _differences(spec.config, target.config, _sizes(spec.config)))
        return _mtp_file(spec, target)
    _require_same_tokens(header, target.header)
    return DraftFile(SIMPLE, spec, target)


def _mtp_file(source: ModelSpec, target: ModelSpec) -> DraftFile:
    return DraftFile(MTP, mtp.MtpSpec.of(source, target), target, taps=(source.config.layers,))


def _sizes(config: Config) -> dict[str, object]:
    """Gives what an MTP sidecar must have in common with its target."""
    return {
        "architecture": config.architecture,
        "width": config.width,
        "vocabulary": config.vocab_size,
        "layers": config.layers,
        "head size": config.head_size,
        "streams": config.residual_width // config.width,
    }


def _differences(draft: Config, target: Config, names: Iterable[str]) -> list[str]:
    own = _sizes(draft)
    wanted = _sizes(target)
    return [f"{name} {own[name]} against {wanted[name]}" for name in names if own[name] != wanted[name]]


def _refuse_differences(header: Header, target: Header, differences: list[str]) -> None:
    if differences:
        raise header.error(f"made for another model than {target.path.name}: {'; '.join(differences)}")


def _require_same_tokens(header: Header, target: Header) -> None:
    """Refuses a draft model whose vocabulary differs in more than its padding.

    Converters fill a vocabulary up with tokens like [PAD151936], some of which later models put to use.
    """
    own = header.get("tokenizer.ggml.tokens", list)
    theirs = target.get("tokenizer.ggml.tokens", list)
    other = f"its vocabulary is not that of {target.path.name}"
    if abs(len(own) - len(theirs)) > MAX_PADDING:
        raise header.error(f"{other}: {len(own):,} tokens against {len(theirs):,}")
    for id, (token, wanted) in enumerate(itertools.zip_longest(own, theirs)):
        if token != wanted and not any(re.fullmatch(r"\[PAD\d+\]", text or "") for text in (token, wanted)):
            token, wanted = ("absent" if text is None else f"{text!r:.40}" for text in (token, wanted))
            raise header.error(f"{other}: token {id} is {token} against {wanted}")
