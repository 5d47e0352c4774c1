"""The vision tower that both kinds of projector have: its weights, what it computes, and how a file names them.

A token is a square cell of patches. Attention does not mind their order, so they run cell by cell from the start, and
merging a cell's patches at the end is only a change of shape.
"""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jinfer.models.loader import DefaultPlacement, WeightLoader
from jinfer.models.tensors import TensorScope
from jinfer.models.vision.projector import PATCH_FORMAT, Projector
from jinfer.multimodal.tiles import ImageTile
from jinfer.ops.backend import Backend
from jinfer.ops.batch import Array, BatchRows
from jinfer.ops.matrix import Linear
from jinfer.ops.patches import Gelu, LayerNorm, vision_attention, vision_linear

_ROPE_BASE = 1e4


class Patches(NamedTuple):
    pixels: Array  # uint8 [N, P * P * 3]
    coordinates: Array  # float32 [N, 2]: each one's row and column
    grid_coordinates: Array  # float32 [N, 2]: the same, stretched over the learned grid of positions


def patch_shapes(projector: Projector, length: int) -> Any:
    shape_of: Any = jax.ShapeDtypeStruct
    coordinates = shape_of((length, 2), np.float32)
    return Patches(shape_of((length, 3 * projector.patch**2), np.uint8), coordinates, coordinates)


def extract_patches(tile: ImageTile, projector: Projector, length: int) -> Patches:
    """Splits a tile into patches on the host, cell by cell, and pads them to `length`."""
    rows, columns = tile.grid
    cell = projector.cell
    size = projector.patch
    count = tile.grid.tokens * cell**2
    sides = np.array([rows * cell, columns * cell])  # in patches
    pixels = tile.pixels[: sides[0] * size, : sides[1] * size].reshape(rows, cell, size, columns, cell, size * 3)
    coordinates = np.indices(tuple(sides)).reshape(2, rows, cell, columns, cell)
    coordinates = coordinates.transpose(1, 3, 2, 4, 0).reshape(count, 2)
    padded: Any = Patches(*(np.zeros(array.shape, array.dtype) for array in patch_shapes(projector, length)))
    padded.pixels[:count] = pixels.transpose(0, 3, 1, 4, 2, 5).reshape(count, -1)
    padded.coordinates[:count] = coordinates
    padded.grid_coordinates[:count] = coordinates * (projector.side - 1) / np.maximum(sides - 1, 1)
    return padded


class PatchEmbedding(struct.PyTreeNode):
    """Projects patches of pixels to the width of the tower, and adds their position embeddings."""

    scale: Array  # float32 [P * P * 3], which with `shift` normalises the pixels
    shift: Array
    projection: Linear
    positions: Array  # float32 [G, G, W]
    frequencies: Array | None  # float32 [d / 4], if there is RoPE

    def __call__(self, patches: Patches, rows: BatchRows) -> tuple[jax.Array, jax.Array | None]:
        """Gives x [N, W], and RoPE's angles, of which the first half follow the row and the rest the column."""
        pixels = jnp.asarray(patches.pixels * self.scale + self.shift)
        positions = self._interpolate_positions(patches.grid_coordinates)
        (x,) = vision_linear(pixels, None, [self.projection], rows, positions)
        if self.frequencies is None:
            return x, None
        angles = (patches.coordinates[:, :, None] * self.frequencies).reshape(len(x), -1)
        return x, jnp.stack([jnp.cos(angles), jnp.sin(angles)], axis=1)

    def _interpolate_positions(self, coordinates: Array) -> jax.Array:
        """Interpolates the learned position embeddings bilinearly."""
        low = jnp.floor(coordinates).astype(jnp.int32)
        high = jnp.minimum(low + 1, len(self.positions) - 1)
        fraction = coordinates - low
        terms = []
        for (y, y_weight), (x, x_weight) in itertools.product([(low, 1 - fraction), (high, fraction)], repeat=2):
            terms.append(jnp.asarray(self.positions)[y[:, 0], x[:, 1]] * (y_weight[:, :1] * x_weight[:, 1:]))
        return sum(terms[1:], terms[0])


class VisionBlock(struct.PyTreeNode):
    norms: tuple[LayerNorm, LayerNorm]
    qkv: list[Linear]
    output: Linear
    up: Linear
    down: Linear
    heads: int = struct.field(pytree_node=False)

    def __call__(self, x: jax.Array, angles: jax.Array | None, rows: BatchRows) -> jax.Array:
        """Computes x + output(attention(norm(x))) for x [N, W], and then x + down(gelu(up(norm(x))))."""
        with jax.named_scope("Attention"):
            q, k, v = vision_linear(x, self.norms[0], self.qkv, rows)
            mixed = vision_attention(q, k, v, self.heads, angles, rows)
            (x,) = vision_linear(mixed, None, [self.output], rows, x)
        with jax.named_scope("MLP"):
            (hidden,) = vision_linear(x, self.norms[1], [self.up], rows)
            return vision_linear(hidden, Gelu(), [self.down], rows, x)[0]


class Merger(struct.PyTreeNode):
    norm: LayerNorm
    layers: list[Linear]

    def __call__(self, x: jax.Array, rows: BatchRows) -> jax.Array:
        """Merges the patches x [N, W] into the language model's embeddings [tokens, D]. `rows` counts the tokens."""
        x = x.reshape(-1, self.layers[0].weight.shape[1])
        for index, layer in enumerate(self.layers):
            (x,) = vision_linear(x, Gelu(exact=True) if index else self.norm, [layer], rows)
        return x


class Tower(struct.PyTreeNode):
    embedding: PatchEmbedding
    blocks: list[VisionBlock]
    merger: Merger


def load_tower(projector: Projector, backend: Backend, load_mode: str) -> Tower:
    """Loads a projector's weights to JAX's default device."""
    config = projector.config
    scope = TensorScope(projector.header, config)
    loader = WeightLoader(load_mode)
    widths = [config.width * projector.cell**2] * len(projector.merger) + [projector.output_width]
    layers = [scope.linear(name, widths[index + 1], widths[index]) for index, name in enumerate(projector.merger)]
    # Qwen's tower takes two frames of a video, and an image is both.
    names = ["v.patch_embd.weight", "v.patch_embd.weight.1"] if projector.is_qwen else ["v.patch_embd.weight"]
    frames = [scope.floats(name, config.width, 3, projector.patch, projector.patch) for name in names]
    bias = scope.floats("v.patch_embd.bias", config.width)
    positions = scope.floats("v.position_embd.weight", projector.side**2, config.width)
    blocks = [_block_tensors(scope.within(f"v.blk.{index}.")) for index in range(config.layers)]
    merger = Merger(_norm_tensors(scope, "v.post_ln"), layers)
    scope.refuse_unused([frames, bias, positions, blocks, merger])

    kernel = np.sum([loader.read(frame) for frame in frames], axis=0)
    kernel = np.ascontiguousarray(kernel.transpose(0, 2, 3, 1)).reshape(config.width, -1)
    matrix = backend.place(kernel.view(np.uint8).ravel(), PATCH_FORMAT, (config.width, kernel.shape[1]))
    embedding = _patch_embedding(projector, Linear(matrix, bias), loader.read(positions))
    return loader.finish(loader.load(Tower(embedding, blocks, merger), DefaultPlacement(backend)))


def _patch_embedding(projector: Projector, projection: Linear, positions: np.ndarray) -> PatchEmbedding:
    mean, deviation = np.tile(np.array([projector.mean, projector.deviation], np.float32), projector.patch**2)
    frequencies = None
    if projector.is_qwen:
        quarter = projector.config.head_size // 4
        frequencies = (_ROPE_BASE ** -(np.arange(quarter) / quarter)).astype(np.float32)
    return PatchEmbedding(
        scale=1 / (255 * deviation),
        shift=-mean / deviation,
        projection=projection,
        positions=positions.reshape(projector.side, projector.side, -1),
        frequencies=frequencies,
    )


def _block_tensors(scope: TensorScope) -> VisionBlock:
    width = scope.config.width
    hidden = scope.config.ffn_width
    qkv = []
    for index, name in enumerate(["attn_q", "attn_k", "attn_v"]):
        if "attn_qkv.weight" in scope:
            rows = range(index * width, (index + 1) * width)
            qkv.append(_linear_tensors(scope, "attn_qkv", 3 * width, width, rows))
        else:
            qkv.append(_linear_tensors(scope, name, width, width))
    # Older files have the names of the two feed-forward matrices the wrong way round.
    is_swapped = hidden != width and "ffn_down.weight" in scope and scope.find("ffn_down.weight").shape[-1] == width
    return VisionBlock(
        norms=(_norm_tensors(scope, "ln1"), _norm_tensors(scope, "ln2")),
        qkv=qkv,
        output=_linear_tensors(scope, "attn_out", width, width),
        up=_linear_tensors(scope, "ffn_down" if is_swapped else "ffn_up", hidden, width),
        down=_linear_tensors(scope, "ffn_up" if is_swapped else "ffn_down", width, hidden),
        heads=scope.config.heads,
    )


def _linear_tensors(scope: TensorScope, name: str, outputs: int, inputs: int, rows: range | None = None) -> Linear:
    """Describes a matrix, or some of its rows. Unlike a language model's, it must have a bias."""
    weight = scope.matrix(f"{name}.weight", outputs, inputs, rows=rows)
    return Linear(weight, scope.floats(f"{name}.bias", outputs, rows=rows))


def _norm_tensors(scope: TensorScope, name: str) -> LayerNorm:
    weight = scope.floats(f"{name}.weight", scope.config.width)
    bias = scope.floats(f"{name}.bias", scope.config.width)
    return LayerNorm(weight, bias, scope.config.norm_epsilon)
