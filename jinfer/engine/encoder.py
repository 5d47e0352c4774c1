"""Turns views of pictures into rows for the language model."""

import dataclasses
import logging
from collections.abc import Generator
from typing import Any, NamedTuple

import jax
import numpy as np

from jinfer.models.vision import Projector
from jinfer.models.vision.tower import Block, Entrance, Merger, cut_patches, load_tower, patch_shapes
from jinfer.ops.backend import Backend
from jinfer.ops.batch import Rows
from jinfer.ops.gpu.catalogue import matmul
from jinfer.ops.patches import attention_kernel
from jinfer.ops.self_check import prove
from jinfer.pictures.views import View
from jinfer.placement.site import Program, Site

log = logging.getLogger(__name__)


class Programs(NamedTuple):
    """Of one bucket. Blocks whose weights are alike have the same program."""

    entrance: Program
    blocks: list[Program]
    merger: Program


class Encoder:
    """A projector's weights on a site of one device, with the programs for every size of view."""

    def __init__(self, projector: Projector, site: Site, load_mode: str = "mmap") -> None:
        self.projector, self._backend = projector, _with_kernels(projector, site.prefill_backend, site.devices[0])
        self._site, self._load_mode = site, load_mode
        self.load()
        self.programs = {tokens: self._compile(tokens, site) for tokens in projector.buckets}

    def load(self) -> None:
        with jax.default_device(self._site.devices[0]):
            self.weights = self._site.put(load_tower(self.projector, self._backend, self._load_mode))

    def encode(self, view: View) -> Generator[None, None, np.ndarray]:
        """Gives float32 [tokens, D]. It yields after each block, with the device idle, so that others get a turn."""
        tokens, area, weights = view.grid.tokens, self.projector.cell**2, self.weights
        bucket = min(bucket for bucket in self.programs if bucket >= tokens)
        programs, rows = self.programs[bucket], self._rows(tokens * area)
        x, angles = programs.entrance.run(weights.entrance, cut_patches(view, self.projector, bucket * area), rows)
        for program, block in zip(programs.blocks, weights.blocks, strict=True):
            x = program.run(block, x, angles, rows)
            x.block_until_ready()
            yield
        return np.asarray(programs.merger.run(weights.merger, x, self._rows(tokens)))[:tokens].copy()

    def _compile(self, tokens: int, site: Site) -> Programs:
        weights, rows = self.weights, self._rows(0)
        patches = patch_shapes(self.projector, tokens * self.projector.cell**2)
        entrance = site.compile(Entrance.__call__, weights.entrance, patches, rows)
        blocks = [site.compile(Block.__call__, block, *entrance.results, rows) for block in weights.blocks]
        return Programs(entrance, blocks, site.compile(Merger.__call__, weights.merger, entrance.results[0], rows))

    def _rows(self, count: int) -> Rows:
        """On a GPU all are a prefill's."""
        return Rows(np.array(count, np.int32), self._backend, np.array(0, np.int32), most_decoding=1)


def _with_kernels(projector: Projector, backend: Backend, device: Any) -> Backend:
    """With those Pallas kernels that the tower needs and that pass their check."""
    kernels = [form for format in projector.formats for form in (matmul(format), matmul(format).for_prefill)]
    kernels.append(attention_kernel(projector.config.head_size).for_prefill)
    if forms := list(filter(dataclasses.replace(backend, proven=None).runs, kernels)):
        backend = dataclasses.replace(backend, proven=prove(forms, backend, device))
    if slow := [f.name for f in projector.formats if not backend.has_kernels(f) and not backend.runs(matmul(f))]:
        log.warning("the projector's %s matrices run through the plain-JAX reference, which is slow", ", ".join(slow))
    return backend
