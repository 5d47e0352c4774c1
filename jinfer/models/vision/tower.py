"""The vision tower that both kinds of projector have: its weights, what it computes, and how a file names them.

A token is a square cell of patches. Attention does not mind their order, so they run cell by cell from the start, and
joining a cell's patches at the end is only a change of shape.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jinfer.models.loader import WeightLoader
from jinfer.models.vision.projector import PATCH_FORMAT, Projector
from jinfer.multimodal.tiles import ImageTile
from jinfer.ops.backend import Backend
from jinfer.ops.batch import Array, BatchRows
from jinfer.ops.matrix import Linear
from jinfer.ops.patches import Gelu, LayerNorm, vision_attention, vision_linear

_ROPE_BASE = 1e4


class Patches(NamedTuple):
    pixels: Array  # uint8 [N, P * P * 3]
    places: Array  # float32 [N, 2]: each one's row and column
    samples: Array  # float32 [N, 2]: the same, stretched over the learned grid


def patch_shapes(projector: Projector, length: int) -> Any:
    like: Any = jax.ShapeDtypeStruct
    return Patches(like((length, 3 * projector.patch**2), np.uint8), *[like((length, 2), np.float32)] * 2)


def extract_patches(view: ImageTile, projector: Projector, length: int) -> Patches:
    """On the host, padded to `length`."""
    (rows, columns), cell, size = view.grid, projector.cell, projector.patch
    count, sides = view.grid.tokens * cell**2, np.array([rows * cell, columns * cell])
    pixels = view.pixels[: sides[0] * size, : sides[1] * size].reshape(rows, cell, size, columns, cell, size * 3)
    places = np.indices(tuple(sides)).reshape(2, rows, cell, columns, cell).transpose(1, 3, 2, 4, 0).reshape(count, 2)
    padded = [np.zeros(like.shape, like.dtype) for like in patch_shapes(projector, length)]
    padded[0][:count] = pixels.transpose(0, 3, 1, 4, 2, 5).reshape(count, -1)
    padded[1][:count], padded[2][:count] = places, places * (projector.side - 1) / np.maximum(sides - 1, 1)
    return Patches(*padded)


class PatchEmbedding(struct.PyTreeNode):
    scale: jax.Array  # float32 [P * P * 3]
    shift: jax.Array
    embedding: Linear
    positions: jax.Array  # float32 [G, G, W]
    frequencies: jax.Array | None  # float32 [d / 4], if there is RoPE

    def __call__(self, patches: Patches, rows: BatchRows) -> tuple[jax.Array, jax.Array | None]:
        """-> x [N, W], and RoPE's angles, of which the first half follow the row and the rest the column."""
        pixels = patches.pixels * self.scale + self.shift
        (x,) = vision_linear(pixels, None, [self.embedding], rows, self._sample(patches.samples))
        if self.frequencies is None:
            return x, None
        angles = (patches.places[:, :, None] * self.frequencies).reshape(len(x), -1)
        return x, jnp.stack([jnp.cos(angles), jnp.sin(angles)], axis=1)

    def _sample(self, places: Array) -> jax.Array:
        """Bilinearly."""
        low = jnp.floor(places).astype(jnp.int32)
        corners = [(low, 1 - (places - low)), (jnp.minimum(low + 1, len(self.positions) - 1), places - low)]
        terms = [self.positions[y[:, 0], x[:, 1]] * (a[:, :1] * b[:, 1:]) for y, a in corners for x, b in corners]
        return sum(terms[1:], terms[0])


class VisionBlock(struct.PyTreeNode):
    norms: tuple[LayerNorm, LayerNorm]
    qkv: list[Linear]
    output: Linear
    up: Linear
    down: Linear
    heads: int = struct.field(pytree_node=False)

    def __call__(self, x: jax.Array, angles: jax.Array | None, rows: BatchRows) -> jax.Array:
        """x [N, W] -> x + output(attention(norm(x))), and then x + down(gelu(up(norm(x))))"""
        q, k, v = vision_linear(x, self.norms[0], self.qkv, rows)
        (x,) = vision_linear(vision_attention(q, k, v, self.heads, angles, rows), None, [self.output], rows, x)
        (hidden,) = vision_linear(x, self.norms[1], [self.up], rows)
        return vision_linear(hidden, Gelu(), [self.down], rows, x)[0]


class Merger(struct.PyTreeNode):
    norm: LayerNorm
    layers: list[Linear]

    def __call__(self, x: jax.Array, rows: BatchRows) -> jax.Array:
        """x [N, W] -> [tokens, D]. `rows` counts the tokens."""
        x = x.reshape(-1, self.layers[0].weight.shape[1])
        for index, layer in enumerate(self.layers):
            (x,) = vision_linear(x, Gelu(exact=True) if index else self.norm, [layer], rows)
        return x


class Tower(struct.PyTreeNode):
    embedding: PatchEmbedding
    blocks: list[VisionBlock]
    merger: Merger


def load_tower(projector: Projector, backend: Backend, load_mode: str) -> Tower:
    """To JAX's default device."""
    c, source = (
        projector.config,
        WeightLoader(projector.header, projector.config, backend, load_mode, projector.tensors),
    )
    sizes = [c.width * projector.cell**2] * len(projector.merger) + [projector.output_width]
    merger = [source.dense(name, sizes[i + 1], sizes[i]) for i, name in enumerate(projector.merger)]
    tower = Tower(
        _load_entrance(source, projector, backend),
        [_load_block(source, f"v.blk.{index}") for index in range(c.layers)],
        Merger(_load_norm(source, "v.post_ln"), merger),
    )
    source.finish(tower)
    return tower


def _load_entrance(source: WeightLoader, projector: Projector, backend: Backend) -> PatchEmbedding:
    width, size, side = source.config.width, projector.patch, projector.side
    # Qwen's tower takes two frames of a video, and an image is both.
    frames = ["v.patch_embd.weight"] + ["v.patch_embd.weight.1"] * projector.is_qwen
    weights = np.sum([source.values(name, width, 3, size, size) for name in frames], axis=0)
    weights = np.ascontiguousarray(weights.transpose(0, 2, 3, 1)).reshape(width, -1)
    matrix = source.place(weights.view(np.uint8).ravel(), PATCH_FORMAT, (width, weights.shape[1]), 0, backend)
    mean, deviation = np.tile(np.array([projector.mean, projector.deviation], np.float32), size * size)
    quarter = source.config.head_size // 4
    return PatchEmbedding(
        scale=source.array(1 / (255 * deviation)),
        shift=source.array(-mean / deviation),
        embedding=Linear(matrix, source.floats("v.patch_embd.bias", width)),
        positions=source.array(source.values("v.position_embd.weight", side * side, width).reshape(side, side, width)),
        frequencies=source.array((_ROPE_BASE ** -(np.arange(quarter) / quarter)).astype(np.float32))
        if projector.is_qwen
        else None,
    )


def _load_block(source: WeightLoader, prefix: str) -> VisionBlock:
    width, hidden = source.config.width, source.config.ffn_width
    if (fused := f"{prefix}.attn_qkv") + ".weight" in source:
        biases, parts = source.values(f"{fused}.bias", 3 * width), [range(i * width, (i + 1) * width) for i in range(3)]
        matrices = [source.matrix(f"{fused}.weight", 3 * width, width, rows=rows) for rows in parts]
        qkv = list(map(Linear, matrices, map(source.array, np.split(biases, 3))))
    else:
        qkv = [_load_dense(source, f"{prefix}.attn_{letter}", width, width) for letter in "qkv"]
    up, down = f"{prefix}.ffn_up", f"{prefix}.ffn_down"
    if f"{down}.weight" in source and hidden != width == source.header.tensors[f"{down}.weight"].shape[-1]:
        up, down = down, up  # as older files have them
    return VisionBlock(
        norms=(_load_norm(source, f"{prefix}.ln1"), _load_norm(source, f"{prefix}.ln2")),
        qkv=qkv,
        output=_load_dense(source, f"{prefix}.attn_out", width, width),
        up=_load_dense(source, up, hidden, width),
        down=_load_dense(source, down, width, hidden),
        heads=source.config.heads,
    )


def _load_dense(source: WeightLoader, name: str, outputs: int, inputs: int) -> Linear:
    """Unlike a language model's, it must have a bias."""
    return Linear(source.matrix(f"{name}.weight", outputs, inputs), source.floats(f"{name}.bias", outputs))


def _load_norm(source: WeightLoader, name: str) -> LayerNorm:
    weight, bias = (source.floats(f"{name}.{part}", source.config.width) for part in ("weight", "bias"))
    return LayerNorm(weight, bias, source.config.norm_epsilon)
