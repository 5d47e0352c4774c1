"""Chooses the drafters that have weights, and refuses those made for another model, from the headers alone."""

import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from jinfer.errors import RequestError
from jinfer.models.arch.registry import ARCHITECTURES, config_of, is_dflash, is_sidecar, sizes_of
from jinfer.models.config import Config, head_name, read_config, trunk_tensors
from jinfer.models.decoder import ModelCache, Params, cache_shapes
from jinfer.models.draft import dflash, mtp
from jinfer.models.draft.dflash_sizes import read_sizes
from jinfer.models.draft.head import DraftHead
from jinfer.models.loader import WeightLoader
from jinfer.options.model import ModelOptions
from jinfer.weights.header import Header, Tensor

SIMPLE, MTP, DFLASH, DFLASH2 = "draft-simple", "draft-mtp", "draft-dflash", "draft-dflash2"
MAX_PADDING = 128  # entries by which a draft model's vocabulary may differ from the target's

_KINDS = {SIMPLE: SIMPLE, MTP: MTP, DFLASH: DFLASH, DFLASH2: DFLASH}  # by type, in the order of their priority
_NOUNS = {SIMPLE: "a whole model", MTP: "an MTP sidecar", DFLASH: "a DFlash drafter"}


@dataclass(frozen=True, eq=False)
class DraftFile:
    kind: str
    header: Header = field(repr=False)
    config: Config = field(repr=False)
    tensors: tuple[Tensor, ...] = field(repr=False)  # those that it loads
    taps: tuple[int, ...] = ()  # the target's residuals that it reads: i is the one after i layers
    longest: int | None = None  # of its drafts

    def cache_shapes(self, pages: int, slots: int, kv_types: tuple[str, str]) -> ModelCache:
        return (mtp.cache_shapes if self.kind == MTP else cache_shapes)(self.config, pages, slots, kv_types)

    def borrowed(self, target: Header) -> list[Tensor]:
        """The target's embedding and head, where it has none of its own."""
        roles = {tensor.name.removesuffix(".weight").rpartition(".")[2] for tensor in self.tensors}
        ends = [
            ("token_embd.weight", {"token_embd", "embed_tokens"}),
            (head_name(target), {"output", "shared_head_head"}),
        ]
        names = dict.fromkeys(name for name, own in ends if self.kind != SIMPLE and not own & roles)
        return [target.tensors[name] for name in names if name in target.tensors]

    def load(self, source: WeightLoader, target: Params, options: ModelOptions) -> Params | DraftHead:
        if self.kind == SIMPLE:
            return ARCHITECTURES[self.config.architecture].load_params(source, options)
        return mtp.load(source, target) if self.kind == MTP else dflash.load(source, target, options)


def choose_drafters(target: Header, draft: Header | None, types: tuple[str, ...] | None) -> tuple[DraftFile, ...]:
    """The drafters for -m, -md and --spec-type, by priority. The default is that of -md, or else embedded MTP."""
    config = config_of(target)
    file = None if draft is None else _read(draft, target, config)
    embedded = _mtp(target, config, sidecar=False) if mtp.has_block(target, config) else None
    if types is None:
        return tuple(filter(None, [file or embedded]))

    if file and file.kind not in map(_KINDS.get, types):
        raise file.header.error(
            f"{_NOUNS[file.kind]}, which --spec-type {','.join(types) or 'none'} does not use; add {file.kind}"
        )
    available, chosen = {each.kind: each for each in (embedded, file) if each}, {}
    for name in (name for name in _KINDS if name in types):
        if name == MTP and MTP not in available:
            raise target.error(f"it has no MTP block for {MTP}; use a file that has one, or give a sidecar with -md")
        if (kind := _KINDS[name]) not in available:
            given = f", but {file.header.path} is {_NOUNS[file.kind]}" if file else ""
            raise RequestError(f"--spec-type {name} needs {_NOUNS[kind]} as -md{given}")
        chosen[kind] = drafter = available[kind]
        if name == DFLASH2 and not read_sizes(drafter.header, drafter.config).second:
            raise drafter.header.error(f"a first-generation DFlash drafter, so use {DFLASH} in place of {DFLASH2}")
    return tuple(chosen.values())


def sidecar_kinds(types: tuple[str, ...] | None, target: Header | None = None) -> list[str]:
    """Gives the kinds of drafter to look for in a repository. A `target` with its own MTP block needs no other."""
    wanted = {MTP, DFLASH} if types is None else {_KINDS.get(name) for name in types}
    if MTP in wanted and target and mtp.has_block(target, config_of(target)):
        wanted.remove(MTP)
    return [kind.removeprefix("draft-") for kind in (MTP, DFLASH) if kind in wanted]


def _read(header: Header, target: Header, wanted: Config) -> DraftFile:
    if is_dflash(header):
        config = read_config(header)
        sizes = read_sizes(header, config)
        taps = {} if all(0 <= tap <= wanted.layers for tap in sizes.taps) else {"tapped layers": list(sizes.taps)}
        theirs = _sizes(wanted) | {"tapped layers": f"{wanted.layers} layers"}
        _require_same(header, target, _sizes(config, "width", "vocabulary") | taps, theirs)
        return DraftFile(DFLASH, header, config, tuple(header.tensors.values()), sizes.taps, sizes.block - 1)
    config = sizes_of(header)
    if is_sidecar(header, config):
        _require_same(header, target, _sizes(config), _sizes(wanted))
        return _mtp(header, config, sidecar=True)
    _require_same_tokens(header, target)
    return DraftFile(SIMPLE, header, config, tuple(trunk_tensors(header, config)))


def _mtp(header: Header, config: Config, sidecar: bool) -> DraftFile:
    return DraftFile(MTP, header, config, tuple(mtp.tensors(header, config, sidecar)), (config.layers,))


def _sizes(c: Config, *only: str) -> dict[str, Any]:
    sizes = {"architecture": c.architecture, "width": c.width, "vocabulary": c.vocab_size}
    sizes |= {"layers": c.layers, "head size": c.head_size, "streams": c.residual_width // c.width}
    return {name: sizes[name] for name in only or sizes}


def _require_same(header: Header, target: Header, own: Mapping[str, Any], theirs: Mapping[str, Any]) -> None:
    if differences := [f"{name} {size} against {theirs[name]}" for name, size in own.items() if size != theirs[name]]:
        raise header.error(f"made for another model than {target.path.name}: {'; '.join(differences)}")


def _require_same_tokens(header: Header, target: Header) -> None:
    """Converters fill a vocabulary up with tokens like [PAD151936], some of which later models put to use."""
    own, theirs = (each.get("tokenizer.ggml.tokens", list) for each in (header, target))
    other = f"its vocabulary is not that of {target.path.name}"
    if abs(len(own) - len(theirs)) > MAX_PADDING:
        raise header.error(f"{other}: {len(own):,} tokens against {len(theirs):,}")
    for id, (token, wanted) in enumerate(itertools.zip_longest(own, theirs)):
        if token != wanted and not any(re.fullmatch(r"\[PAD\d+\]", text or "") for text in (token, wanted)):
            token, wanted = ("absent" if text is None else f"{text!r:.40}" for text in (token, wanted))
            raise header.error(f"{other}: token {id} is {token} against {wanted}")
