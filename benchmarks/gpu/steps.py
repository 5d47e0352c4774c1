"""Compiles the 27B's steps for an absent card, from headers alone, and holds their memory against the plan."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks import synthetic, synthetic_vocabulary
from benchmarks.gpu.inspection import copied_shapes, largest_made, require
from jinfer.models.architectures import ARCHITECTURES
from jinfer.models.config import trunk_tensors
from jinfer.models.decoder import Cache, Params, commit, rules_of, trunk
from jinfer.models.drafters import choose_drafters
from jinfer.models.source import Source
from jinfer.ops.backend import Backend
from jinfer.ops.batch import Batch, pack
from jinfer.ops.gpu.isolation import Result
from jinfer.ops.matrix import Matrix
from jinfer.ops.sample import SETTINGS, Slots, logprobs, sample
from jinfer.ops.tape import Tape, feed, kept
from jinfer.options.drafts import DraftOptions
from jinfer.options.engine import EngineOptions
from jinfer.options.model import ModelOptions
from jinfer.placement.devices import Device
from jinfer.placement.plan import MIB, NO_DRAFTS, make_plan
from jinfer.speculation import reading, verifier
from jinfer.weights.formats import Format
from jinfer.weights.header import read_header
from pallas_kernels.tiling import tiled_shape

Shape = jax.ShapeDtypeStruct
CONTEXT = 196_608
_END_IDS = synthetic_vocabulary.END_OF_TEXT, synthetic_vocabulary.IM_END


class Steps:
    """The `kind` is "decode", "prefill", or "drafts" and then one of "verifier", "MTP" and "DFlash2"."""

    def __init__(self, compile: Callable[..., Any], backend: Backend, folder: Path, kind: str, mix: str) -> None:
        self._compile, self._backend, self._kind, self._results = compile, backend, kind, {}
        synthetic.write_hollow(folder / "27B.gguf", "27B", mix, mtp=kind.startswith("drafts"))
        synthetic.write_hollow_dflash(folder / "dflash.gguf")
        header, dflash = read_header(folder / "27B.gguf"), read_header(folder / "dflash.gguf")
        files = choose_drafters(header, dflash if kind.endswith("DFlash2") else None, None)
        card, options = Device("card", False, 1 << 37, 1 << 37, backend.target), EngineOptions(ctx_size=CONTEXT)
        self._plan = plan = make_plan(header, card, options, DraftOptions() if files else NO_DRAFTS, files)
        self._tape = Tape.shapes(plan.parallel, plan.context)

        source = AbstractSource(header, plan.config, backend)
        self._params = ARCHITECTURES[plan.config.architecture].load_params(source, ModelOptions())
        self._readers = [
            file.load(
                AbstractSource(file.header, file.config, backend, "mmap", file.tensors), self._params, ModelOptions()
            )
            for file in files
        ]

    def check(self) -> Result:
        self._check_weights()
        if self._kind == "drafts verifier":
            self._check_verifying()
            self._check_sampler()
        elif self._readers:
            self._check_drafter()
        else:
            self._check_step(self._kind == "prefill")
        return self._results

    def _check_weights(self) -> None:
        plan, weights = self._plan, [self._params, *self._readers]
        held = _bytes(list({id(leaf): leaf for leaf in jax.tree.leaves(weights)}.values()))  # drafters share some
        tensors = [*trunk_tensors(plan.header, plan.config), *(x for file in plan.drafters for x in file.tensors)]
        self._results["weights to file"] = share = held / sum(tensor.nbytes for tensor in tensors)
        require(share <= 1.05, f"the weights take {share:.3f} times the file's bytes")
        require(held <= plan.weight_bytes + _bytes([x.rope for x in weights]), "the weights take more than planned")

    def _check_step(self, prefill: bool) -> None:
        def step(params: Params, cache: Cache, batch: Batch) -> tuple[jax.Array, Cache]:
            trace, cache = trunk(params, cache, batch)
            return params.head(trace.hidden[: plan.parallel], dataclasses.replace(batch.rows, decoding=None)), cache

        plan, cache = self._plan, self._plan.cache_shapes()
        batch = self._batch(plan.step_tokens if prefill else plan.parallel, prefill)
        compiled = self._program("step", step, self._params, cache, batch, donate=(1,))
        if prefill:
            self._require_smaller(compiled, min(map(_bytes, jax.tree.leaves(cache.pools))))
        else:
            self._require_only_activations(compiled, plan.parallel)

    def _check_verifying(self) -> None:
        def step(params: Params, cache: Cache, batch: Batch) -> Any:
            return trunk(params, cache, batch, self._plan.drafters[0].taps)

        def advance(rules: Any, states: Any, saved: Any, batch: Batch, cursors: jax.Array) -> Any:
            return commit(rules, saved, states, kept(batch, cursors, only_tentative=True))

        cache, batch = self._plan.cache_shapes(), self._batch(self._plan.verifying_rows)
        compiled = self._program("trunk", step, self._params, cache, batch, donate=(1,))
        self._require_only_activations(compiled, len(batch.tokens))
        rest = compiled.out_info[0].saved, batch, self._tape.cursors
        self._program("commit", advance, rules_of(self._params), cache.states, *rest, donate=(1,))
        self._program("feed", lambda batch, tape: feed(batch, tape).replace(pages=None), batch, self._tape)

    def _check_sampler(self) -> None:
        def draw(tape: Tape, logits: Any, draws: Any, masks: Any, slots: Any, then: Any, short: bool) -> Any:
            return then(
                lambda d, past: sample(logits, d, masks, Slots(*slots, past), self._backend, short), draws, tape
            )

        count, size, rows = self._plan.parallel, self._plan.config.vocab_size, self._plan.verifying_rows
        settings, words = Shape((count, SETTINGS.itemsize // 4), np.int32), size // 32
        slots = settings, Shape((count, size), np.float32), Shape((count, words), np.int32)
        verify = functools.partial(verifier.verify, end_ids=_END_IDS)
        for name, width, then, short in [
            ("verifier", rows, verify, True),
            ("verifier of any chain", rows, verify, False),
            ("drawing a draft", count, verifier.guess, True),
        ]:
            inputs = Shape((width, size), np.float32), Shape((width, 4), np.int32), Shape((width, words), np.int32)
            function = functools.partial(draw, then=then, short=short)
            self._program(name, function, self._tape, *inputs, slots, donate=(0,))
        function = functools.partial(logprobs, backend=self._backend)
        self._program("log-probabilities", function, Shape((rows, size), np.float32), Shape((rows,), np.int32))

    def _check_drafter(self) -> None:
        plan, tape, (reader,), (file,) = self._plan, self._tape, self._readers, self._plan.drafters
        cache, block = file.cache_shapes(plan.pages, plan.state_slots, plan.kv_types), self._batch(plan.verifying_rows)
        for name, batch in {"follow": block, "follow a prefill": self._batch(plan.step_tokens, True)}.items():
            taps = [Shape((len(batch.tokens), plan.config.width), np.float32)] * len(file.taps)
            self._program(name, reading.follow, reader, cache, taps, batch, tape.cursors, donate=(1,))
        thought, _ = self._program("begin", reading.begin, reader, cache, block, tape, donate=(1,)).out_info
        rest = self._batch(plan.parallel), np.int32(0), tape
        self._program("guess", reading.guess, reader, cache, thought, *rest, donate=(1, 2))

    def _program(self, name: str, function: Callable[..., Any], *arguments: Any, donate: tuple[int, ...] = ()) -> Any:
        """What is donated must change in place, and all else that the program makes must fit the working memory."""
        compiled, donated = self._compile(function, *arguments, donate=donate), [arguments[i] for i in donate]
        memory, large = compiled.memory_analysis(), {x.shape for x in jax.tree.leaves(donated) if _bytes(x) > MIB}
        require(memory.alias_size_in_bytes >= _bytes(donated), f"{name}: something is not updated in place")
        require(not (copied := large & copied_shapes(compiled.as_text())), f"{name}: XLA copies arrays of {copied}")
        made = memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
        require(made <= self._plan.parts["working memory"], f"{name}: {made:,} bytes of temporaries are over the plan")
        self._results |= {"planned MiB": self._plan.parts["working memory"] / MIB, f"{name} MiB": made / MIB}
        return compiled

    def _require_only_activations(self, compiled: Any, rows: int) -> None:
        """Beside attention's partial sums. The smallest matrix of any size is the keys', of 1024 rows."""
        width, parts = self._plan.config.width, 4 * self._backend.target.attention_warps * 6 * (256 + 2)
        self._require_smaller(compiled, 1024 * width)
        others = compiled.memory_analysis().temp_size_in_bytes - rows * parts
        require(others < rows * 64 * width, f"temporaries but attention's take {others:,} bytes")

    def _require_smaller(self, compiled: Any, limit: int) -> None:
        largest = largest_made(compiled.as_text())
        require(largest < limit, f"XLA makes or copies an array of {largest:,} bytes")
        self._results["largest XLA array MiB"] = largest / MIB

    def _batch(self, rows: int, prefill: bool = False) -> Batch:
        return pack([], rows, self._plan.parallel, self._plan.pages, self._backend, prefill)


class AbstractSource(Source):
    def place(self, data: np.ndarray, format: Format, shape: tuple[int, int], offset: int) -> Matrix:
        return abstract_matrix(format, *shape)


def abstract_matrix(format: Format, rows: int, columns: int) -> Matrix:
    return Matrix(Shape(tiled_shape(format.name, rows, columns), np.uint8), format, (rows, columns))


def _bytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
