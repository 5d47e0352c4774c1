"""Compiles the engine's programs for the 27B on absent GPUs, from headers alone, and holds them against the plan."""

import math
from collections import Counter
from pathlib import Path
from typing import Any

import jax

from benchmarks import synthetic
from benchmarks.gpu.absent import AbsentMesh, Wanted, build_engine
from benchmarks.gpu.inspection import collectives, copied_shapes, largest_made, launches_by_layer, require
from jinfer.backends.isolation import Result
from jinfer.devices.devices import Device, Machine
from jinfer.models.decoder import Params
from jinfer.models.draft.drafters import choose_drafters
from jinfer.options.devices import DeviceOptions
from jinfer.options.drafts import DraftOptions
from jinfer.options.engine import EngineOptions
from jinfer.planner.fitting import make_plan
from jinfer.planner.plan import MIB, NO_DRAFTS
from jinfer.weights.header import read_header

CONTEXT = 196_608
_FREE = 1 << 37
_DRAFTER = {"extend", "start_draft", "draft_step"}
_SAMPLER = {"commit", "feed", "sample", "logprobs"}
# The most kernels of a layer in decoding, on one GPU. With several, XLA adds the residual after each all-reduce.
_LAYER_LAUNCHES = {"delta-net": 8, "attention": 10}
_OTHER_LAUNCHES = 20  # of a step: the embedding, RoPE's angles, and the indices that all layers share
# For each kind of task: the plan's name for the rows of its step, and the programs that it compiles.
KINDS = {
    "decode": ("parallel", {"stage", "logits"}),
    "prefill": ("step_tokens", {"stage"}),
    "drafts verifier": ("verifying_rows", {"stage", *_SAMPLER}),
    "drafts MTP": (None, _DRAFTER),
    "drafts DFlash2": (None, _DRAFTER),
    "split decode": ("verifying_rows", {"stage", "logits", *_SAMPLER, *_DRAFTER}),
    "split prefill": ("step_tokens", {"stage", "extend"}),
}


class Check:
    def __init__(self, mesh: AbsentMesh, folder: Path, kind: str, mix: str) -> None:
        self._mesh = mesh
        self._kind = kind
        self._results = {}
        synthetic.write_hollow(folder / "27B.gguf", "27B", mix, mtp=kind not in ("decode", "prefill"))
        header = read_header(folder / "27B.gguf")
        draft = None
        if kind.endswith("DFlash2"):
            synthetic.write_hollow_dflash(folder / "dflash.gguf")
            draft = read_header(folder / "dflash.gguf")
        gpus = [Device(f"CUDA{i}", False, _FREE, mesh.backend) for i in range(len(mesh.devices))]
        machine = Machine(tuple(gpus), Device("CPU", True, _FREE))
        files = choose_drafters(header, draft, None)
        options = EngineOptions(ctx_size=CONTEXT)
        drafts = DraftOptions() if files else NO_DRAFTS
        self._plan = make_plan(header, machine, options, drafts, files, DeviceOptions(split_mode="tensor"))
        self._planned = self._plan.usage[gpus[0]]

    def run(self) -> Result:
        model = build_engine(self._plan, self._mesh)
        self._check_weights([model.params, *model.drafters])
        programs = self._chosen()
        require(not (lacking := KINDS[self._kind][1] - {p.name for p in programs}), f"the engine has no {lacking}")
        for program in programs:
            compiled = program.compile()
            hlo = compiled.as_text()
            memory = compiled.memory_analysis()
            self._check_memory(program, hlo, memory)
            self._check_traffic(program, collectives(hlo))
            if program.name == "stage":
                self._check_step(program, hlo, memory)
            if program.name == "stage" and program.rows != self._plan.step_tokens:
                self._check_launches(launches_by_layer(hlo))
        return self._results | {"programs": len(programs), "planned MiB": self._planned["working memory"] / MIB}

    def _chosen(self) -> list[Wanted]:
        """Of a program that each bucket has, only the one for this step."""
        field, names = KINDS[self._kind]
        plan = self._plan
        programs = [program for program in self._mesh.wanted if program.name in names]
        drafting = [program for program in programs if program.name in ("start_draft", "draft_step")]
        drafting += [program for program in programs if program.name == "sample"][-1:]  # which samples a draft
        return [p for p in programs if not field or p in drafting or p.rows == getattr(plan, field)]

    def _check_weights(self, weights: list[Any]) -> None:
        plan = self._plan
        held = _bytes(list({id(leaf): leaf for leaf in jax.tree.leaves(weights)}.values()))  # drafters share some
        tensors = [*plan.sizes.tensors, *(x for file in plan.drafters for x in file.tensors)]
        self._results["weights to file"] = share = held * len(self._mesh.devices) / sum(x.nbytes for x in tensors)
        require(share <= 1.05, f"the weights take {share:.3f} times the file's bytes")
        ropes = [x.ropes if isinstance(x, Params) else x.rope for x in weights]
        require(held <= self._planned["weights"] + _bytes(ropes), "the weights are over the plan")

    def _check_memory(self, program: Wanted, hlo: str, memory: Any) -> None:
        """What is donated must change in place, and all else that the program makes must fit the working memory."""
        name = program.name
        large = {_shape(x) for x in jax.tree.leaves(program.donated) if _bytes(x) > MIB}
        require(memory.alias_size_in_bytes >= _bytes(program.donated), f"{name}: something is not updated in place")
        require(not (copied := large & copied_shapes(hlo)), f"{name}: XLA copies arrays of {copied}")
        made = memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
        require(made <= self._planned["working memory"], f"{name}: {made:,} bytes of temporaries are over the plan")
        self._results[f"{name} MiB"] = max(made / MIB, self._results.get(f"{name} MiB", 0))

    def _check_traffic(self, program: Wanted, found: list[tuple[str, int]]) -> None:
        """Only activations are summed and only logits are gathered, so no weight or pool passes between GPUs."""
        config = self._plan.config
        is_split = len(self._mesh.devices) > 1
        rows = len(program.arguments[-1]) if program.name == "logits" else program.rows
        allowed = {("all-reduce", rows * config.width), ("all-gather", rows * config.vocab_size)}
        require(not (others := set(found) - allowed), f"{program.name}: the GPUs exchange {others}")
        if program.name == "stage":
            self._results["collectives"] = len(found)
            wanted = is_split * (2 * config.layers + 1)  # and the embedding's
            require(len(found) == wanted, f"a step has {len(found)} collectives, not {wanted}")

    def _check_step(self, program: Wanted, hlo: str, memory: Any) -> None:
        """A prefill makes nothing as large as a pool. Decoding makes only activations and attention's partial sums,
        and nothing as large as the smallest matrix, which is the keys'."""
        width = self._plan.config.width
        rows = program.rows
        largest = largest_made(hlo)
        self._results["largest XLA array MiB"] = largest / MIB
        is_prefill = rows == self._plan.step_tokens
        limit = min(map(_bytes, program.donated[0])) if is_prefill else 1024 * width // len(self._mesh.devices)
        require(largest < limit, f"XLA makes or copies an array of {largest:,} bytes")
        others = memory.temp_size_in_bytes - rows * 4 * self._mesh.backend.target.attention_parts * 6 * (256 + 2)
        require(is_prefill or others < rows * 64 * width, f"temporaries but attention's take {others:,} bytes")

    def _check_launches(self, counts: Counter[int | str]) -> None:
        """What the layers share has the name of the first that needs it, so the first of each kind is not judged."""
        residual_adds = 2 if len(self._mesh.devices) > 1 else 0
        layers = range(self._plan.config.layers)
        attention = [layer for layer in layers if layer % 4 == 3]
        others = counts.total() - counts["repeated"]
        for kind, own in ("delta-net", [layer for layer in layers if layer not in attention]), ("attention", attention):
            most = max(counts[layer] for layer in own[1:])
            self._results[f"launches per {kind} layer"] = most
            limit = _LAYER_LAUNCHES[kind] + residual_adds
            require(most <= limit, f"a layer with {kind} launches {most} kernels, not {limit}")
            others -= most * len(own)
        self._results["launches per step"] = counts.total()
        self._results["of which XLA repeats"] = counts["repeated"]
        require(others <= _OTHER_LAUNCHES, f"a step launches {others} kernels beside its layers' own")


def _shape(leaf: Any) -> tuple[int, ...]:
    """On one GPU."""
    return leaf.sharding.shard_shape(leaf.shape) if getattr(leaf, "sharding", None) else leaf.shape


def _bytes(tree: Any) -> int:
    return sum(math.prod(_shape(leaf)) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
