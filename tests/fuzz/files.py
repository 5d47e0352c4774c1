"""Damaged model files. Only a JinferError may come of them."""

import dataclasses
import functools
import math
import struct

import numpy as np

from jinfer.executor.weights import load_planned
from jinfer.hub.convert import convert
from jinfer.models.vision import read_projector
from jinfer.models.vision.tower import load_tower
from jinfer.options.model import ModelOptions
from jinfer.settings import suggested_sampling
from jinfer.text.grammar.compiler import GrammarCompiler
from jinfer.text.templates.template import ChatTemplate
from jinfer.text.tokenizer import Tokenizer
from jinfer.text.tool_parsers import select_tool_parser
from jinfer.weights.formats import BY_ID
from jinfer.weights.header import Header, read_header
from tests import tiny, tiny_drafters, tiny_vision
from tests.planner.plans import gpus, plan_on
from tests.text import vocabularies

INTEGERS = [0, 1, -1, 2, 3, 7, 8, 33, 255, 4096, 1 << 16, 1 << 24, 2**31 - 1, 2**31, 2**32 - 1, 2**64 - 1, -(2**63)]
REALS = [0.0, -1.0, 0.5, 1.0000001, 5e-324, 1e-38, 1e38, 1e308, math.inf, math.nan]
WORDS = ["", " ", "a", "a b", "\0", "\ufffd", "<0xZZ>", "{{", "a" * 70_000, "llama", "gpt2", "qwen35", "qwen35moe"]
WORDS += ["qwen4exp", "dflash", "clip", "idefics3", "qwen3vl_merger", "yarn", "none", "<|im_end|>"]
TYPES = "<u1", "<i1", "<u2", "<i4", "<u4", "<u8", "<i8", "<f4", "<f8", "?"


def header_bytes(choose, folder):
    """The bytes themselves, after the magic and the version. Zeros follow, so that there can be tensors."""
    path = folder / "fuzzed-00001-of-00002.gguf"
    path.write_bytes(struct.pack("<4sI", b"GGUF", 3) + choose.bytes(512) + bytes(512))
    for tensor in read_header(path).tensors.values():
        assert tensor.offset + tensor.nbytes <= 1032


def vocabulary(choose):
    header = _vocabularies()[choose.below(2)]
    tokenizer = Tokenizer(damaged(choose, header, _keys_read(Tokenizer, header)))
    tokenizer.decode(tokenizer.encode(vocabularies.mixed_text(40), add_special=True))
    tokenizer.decode(range(tokenizer.vocab_size), special=True)
    GrammarCompiler(tokenizer, select_tool_parser("")).thinking()


def model(choose, families):
    """Everything that a start does before it compiles, with one of a model's files damaged."""
    family = choose.one_of(families)
    role = list(family)[-1]
    return start(**family | {role: damaged(choose, family[role], _keys_read_in(role, **family))})


def start(header, draft=None, projector=None):
    projector = projector and read_projector(projector, header)
    asked = {"spec_draft_model": "draft.gguf"} if draft else {}  # or one that does not fit is dropped
    plan_on(gpus(0.01, 24), header, draft, projector, ctx_size=64, **asked)
    plan = plan_on(gpus(), header, draft, projector, **asked)
    loaded, _ = load_planned(plan, ModelOptions())
    if projector:
        load_tower(projector, loaded.backend, "mmap")
    assert 0 <= plan.config.norm_epsilon < math.inf
    suggested_sampling(header)
    ChatTemplate.of(header, loaded.tokenizer).render([{"role": "user", "content": "Hi"}])
    return plan


def families(tiny_file, drafter_file, vision_files):
    """Models' headers by their roles. The last of each is the one to damage."""
    paths = [{"header": tiny_file(name)} for name in ("qwen3-yarn", "qwen35-mtp", "qwen4exp")]
    paths += [{"header": drafter_file("dense"), "draft": drafter_file("dflash2")}]
    paths += [dict(zip(("header", "projector"), vision_files(kind), strict=True)) for kind in tiny_vision.KINDS]
    return [{role: read_header(path) for role, path in family.items()} for family in paths]


def families_in(folder):
    def tiny_file(name):
        convert(tiny.write_checkpoint(folder / name, name), folder / f"{name}.gguf", "f32")
        return folder / f"{name}.gguf"

    return families(tiny_file, tiny_drafters.files_in(folder), tiny_vision.files_in(folder))


def damaged(choose, header, keys):
    """With a few changes that the parser would let through."""
    metadata = dict(header.metadata)
    tensors = dict(header.tensors)
    for _ in range(choose.one_of([1, 1, 1, 2, 3])):
        if tensors and choose.below(4) == 3:
            tensor = tensors.pop(choose.one_of(list(tensors)))
            tensors |= {new.name: new for new in [_tensor(choose, tensor, list(tensors))] if _fits(new)}
        elif (value := _value(choose, metadata.pop(key := choose.one_of(keys), None))) is not None:
            metadata[key] = value
    return Header(header.path, metadata, tensors)


def _value(choose, old):
    """Mostly one of the same type, which gets further."""
    kind = choose.one_of([type(old)] * 6 + [type(None), bool, int, float, str, list, np.ndarray])
    if kind is int:
        return choose.one_of(INTEGERS + ([old // 2, old * 2, old + 1, old - 1] * 3 if type(old) is int else []))
    if kind is list:
        return _changed(choose, old if type(old) is list else WORDS[:4], choose.one_of(WORDS))
    if kind is np.ndarray:
        numbers = _changed(choose, old.tolist() if type(old) is kind else [1, 1, 1], choose.one_of(INTEGERS + REALS))
        with np.errstate(all="ignore"):
            return np.array(numbers, float).astype(choose.one_of([getattr(old, "dtype", "<i4")] * 10 + [*TYPES]))
    return choose.one_of({bool: [True, False], float: REALS, str: WORDS}.get(kind, [None]))


def _changed(choose, items, new):
    at = choose.below(len(items) + 1)
    return choose.one_of([[*items[:at], new, *items[at + 1 :]]] * 3 + [items[:at], [new] * len(items), items * 2, []])


def _tensor(choose, tensor, names):
    first, *rest = parts = tensor.name.split(".")
    number = choose.one_of(["9", "4096", "-1", "x", "", "01", "²", "9" * 400])
    shape = _changed(choose, list(tensor.shape), choose.one_of([n for n in INTEGERS if n >= 0]))[:4] or [1]
    changes = [{"shape": tuple(shape)}, {"shape": (0, *shape[:3])}, {"shape": tensor.shape[::-1]}]
    changes += [{"type_id": choose.below(48)}, {"name": choose.one_of(names or [""])}]
    changes += [{"name": ".".join([first, number, *rest[1:]])}, {"name": ".".join(parts[: choose.below(4)])}]
    return dataclasses.replace(tensor, **choose.one_of(changes))


def _fits(tensor):
    if tensor.type_id not in BY_ID:
        return True
    return (
        not tensor.shape[-1] % tensor.format.block_size and tensor.offset + tensor.nbytes <= tensor.path.stat().st_size
    )


@functools.cache
def _vocabularies():
    return [vocabularies.header_of(make()) for make in (vocabularies.byte_level, vocabularies.sentencepiece)]


_read = {}


def _keys_read(use, header):
    """All that `use` looks for in a sound header, of which many are optional and absent."""

    class Watched(dict):
        def get(self, key, default=None):
            return super().get(keys.setdefault(key, key), default)

        def __contains__(self, key):
            return super().__contains__(keys.setdefault(key, key))

    keys = _read.setdefault(id(header), {})
    if not keys:
        use(Header(header.path, Watched(header.metadata), header.tensors))
    return list(keys)


def _keys_read_in(role, **family):
    keys = _keys_read(lambda header: start(**family | {role: header}), family[role])
    return [key for key in keys if key in family[role].metadata or not key.startswith("tokenizer.")]
