"""The vision encoder: it turns image tiles into embeddings for the language model."""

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


class EncoderPrograms(NamedTuple):
    """The programs of one bucket. Blocks whose weights have the same shapes share a program."""

    embedding: Program
    blocks: list[Program]
    merger: Program


class VisionEncoder:
    """A projector's weights on a mesh of one device, with the programs for every size of tile."""

    def __init__(self, projector: Projector, mesh: DeviceMesh, load_mode: str = "mmap") -> None:
        self.projector = projector
        self._backend = _with_kernels(projector, mesh.prefill_backend, mesh.devices[0])
        self._mesh = mesh
        self._load_mode = load_mode
        self.load()
        self.programs = {tokens: self._compile(tokens, mesh) for tokens in projector.buckets}

    def load(self) -> None:
        with jax.default_device(self._mesh.devices[0]):
            self.weights = self._mesh.put(load_tower(self.projector, self._backend, self._load_mode))

    def encode(self, tile: ImageTile) -> Generator[None, None, np.ndarray]:
        """Returns float32 [tokens, D]. It yields after each block, with the device idle, so that others get a turn."""
        weights = self.weights
        tokens = tile.grid.tokens
        patches_per_token = self.projector.cell**2
        bucket = min(bucket for bucket in self.programs if bucket >= tokens)
        programs = self.programs[bucket]
        rows = self._rows(tokens * patches_per_token)
        patches = extract_patches(tile, self.projector, bucket * patches_per_token)
        x, angles = programs.embedding.run(weights.embedding, patches, rows)
        for program, block in zip(programs.blocks, weights.blocks, strict=True):
            x = program.run(block, x, angles, rows)
            x.block_until_ready()
            yield
        return np.asarray(programs.merger.run(weights.merger, x, self._rows(tokens)))[:tokens].copy()

    def _compile(self, tokens: int, mesh: DeviceMesh) -> EncoderPrograms:
        weights = self.weights
        rows = self._rows(0)
        patches = patch_shapes(self.projector, tokens * self.projector.cell**2)
        embedding = mesh.compile(PatchEmbedding.__call__, weights.embedding, patches, rows)
        blocks = [mesh.compile(VisionBlock.__call__, block, *embedding.results, rows) for block in weights.blocks]
        merger = mesh.compile(Merger.__call__, weights.merger, embedding.results[0], rows)
        return EncoderPrograms(embedding, blocks, merger)

    def _rows(self, count: int) -> BatchRows:
        """Describes so many rows, all of which use a GPU's kernels for prefill."""
        return BatchRows(np.array(count, np.int32), self._backend, np.array(0, np.int32), most_decoding=1)


def _with_kernels(projector: Projector, backend: Backend, device: Any) -> Backend:
    """Returns the back end with those kernels that the tower needs and that work on the device."""
    ops = [*map(matmul, projector.formats), vision_attention(projector.config.head_size)]
    return choose_kernels(ops, backend, device)[0]
