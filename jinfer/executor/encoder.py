"""Turns views of images into rows for the language model."""

import logging
from collections.abc import Generator
from typing import Any, NamedTuple

import jax
import numpy as np

from jinfer.backends.selection import choose_kernels
from jinfer.executor.mesh import DeviceMesh, Program
from jinfer.models.vision import Projector
from jinfer.models.vision.tower import Merger, PatchEmbedding, VisionBlock, extract_patches, load_tower, patch_shapes
from jinfer.multimodal.tiles import ImageTile
from jinfer.ops.backend import Backend
from jinfer.ops.batch import BatchRows
from jinfer.ops.op_spec import matmul, vision_attention

log = logging.getLogger(__name__)


class Programs(NamedTuple):
    """Of one bucket. Blocks whose weights are alike have the same program."""

    entrance: Program
    blocks: list[Program]
    merger: Program


class VisionEncoder:
    """A projector's weights on a mesh of one device, with the programs for every size of view."""

    def __init__(self, projector: Projector, mesh: DeviceMesh, load_mode: str = "mmap") -> None:
        self.projector, self._backend = projector, _with_kernels(projector, mesh.prefill_backend, mesh.devices[0])
        self._mesh, self._load_mode = mesh, load_mode
        self.load()
        self.programs = {tokens: self._compile(tokens, mesh) for tokens in projector.buckets}

    def load(self) -> None:
        with jax.default_device(self._mesh.devices[0]):
            self.weights = self._mesh.put(load_tower(self.projector, self._backend, self._load_mode))

    def encode(self, view: ImageTile) -> Generator[None, None, np.ndarray]:
        """Gives float32 [tokens, D]. It yields after each block, with the device idle, so that others get a turn."""
        tokens, area, weights = view.grid.tokens, self.projector.cell**2, self.weights
        bucket = min(bucket for bucket in self.programs if bucket >= tokens)
        programs, rows = self.programs[bucket], self._rows(tokens * area)
        x, angles = programs.entrance.run(weights.embedding, extract_patches(view, self.projector, bucket * area), rows)
        for program, block in zip(programs.blocks, weights.blocks, strict=True):
            x = program.run(block, x, angles, rows)
            x.block_until_ready()
            yield
        return np.asarray(programs.merger.run(weights.merger, x, self._rows(tokens)))[:tokens].copy()

    def _compile(self, tokens: int, mesh: DeviceMesh) -> Programs:
        weights, rows = self.weights, self._rows(0)
        patches = patch_shapes(self.projector, tokens * self.projector.cell**2)
        entrance = mesh.compile(PatchEmbedding.__call__, weights.embedding, patches, rows)
        blocks = [mesh.compile(VisionBlock.__call__, block, *entrance.results, rows) for block in weights.blocks]
        return Programs(entrance, blocks, mesh.compile(Merger.__call__, weights.merger, entrance.results[0], rows))

    def _rows(self, count: int) -> BatchRows:
        """On a GPU all are a prefill's."""
        return BatchRows(np.array(count, np.int32), self._backend, np.array(0, np.int32), most_decoding=1)


def _with_kernels(projector: Projector, backend: Backend, device: Any) -> Backend:
    """Returns the back end with those kernels that the tower needs and that work on the device."""
    ops = [*map(matmul, projector.formats), vision_attention(projector.config.head_size)]
    return choose_kernels(ops, backend, device)[0]
