"""What a projector file's header says, checked against the language model's."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from jinfer.errors import RequestError
from jinfer.models.config import MAX_BLOCKS, Config, read_epsilon, read_size
from jinfer.models.header_keys import refuse_unsupported_projector_keys
from jinfer.multimodal.processors import QwenProcessor, SmolVLMProcessor
from jinfer.multimodal.tiles import Grid
from jinfer.ops.patches import BAND_ROWS, BLOCK_ROWS, padded_size
from jinfer.weights.formats import BY_NAME, Format
from jinfer.weights.header import Header, Tensor

QWEN = "qwen3vl_merger"
IDEFICS = "idefics3"
MAX_TOKENS = 1 << 16  # of one image
PATCH_FORMAT = BY_NAME["F32"]  # of the patches' matrix, which is rearranged as it is loaded
_MERGERS = {QWEN: ("mm.0", "mm.2"), IDEFICS: ("mm.model.fc",)}
_QWEN_MIN_TOKENS = 8
_QWEN_MAX_TOKENS = 4096

MatrixBytes = Callable[[Format, tuple[int, int]], int]  # the bytes that a matrix of a shape takes on some device


@dataclass(frozen=True)
class Projector:
    """A projector file, before its weights are loaded."""

    header: Header
    config: Config  # the tower's sizes; its architecture is the type of the projector
    processor: QwenProcessor | SmolVLMProcessor
    patch: int  # the side of a patch, in pixels
    cell: int  # the side of a token, in patches
    side: int  # of the learned grid of positions, in patches
    mean: tuple[float, ...]  # of red, green and blue, on a scale of 0 to 1
    deviation: tuple[float, ...]
    output_width: int

    @property
    def is_qwen(self) -> bool:
        return self.config.architecture == QWEN

    @property
    def merger(self) -> tuple[str, ...]:
        """The names of the merger's layers."""
        return _MERGERS[self.config.architecture]

    @property
    def most_tokens(self) -> int:
        """The most tokens of one tile."""
        return self.processor.max_tokens if isinstance(self.processor, QwenProcessor) else self.processor.grid.tokens

    @property
    def buckets(self) -> list[int]:
        """The counts of tokens that tiles are padded to, smallest first."""
        most = self.most_tokens
        if not isinstance(self.processor, QwenProcessor):  # all its tiles have one size
            return [most]
        smaller = [tokens for tokens in (most // 16, most // 4) if tokens >= 64]
        return [*smaller, most]

    @property
    def formats(self) -> list[Format]:
        """The formats of the matrices."""
        found = {PATCH_FORMAT} | {tensor.format for tensor in self.header.tensors.values() if _is_matrix(tensor)}
        return sorted(found, key=lambda format: format.name)

    def bytes_on(self, matrix_bytes: MatrixBytes, is_host: bool) -> int:
        """Gives the bytes of the weights on a device, and the most that encoding a tile takes beside them."""
        weights = sum(_loaded_bytes(tensor, matrix_bytes) for tensor in self.header.tensors.values())
        return weights + self.working_bytes(is_host)

    def working_bytes(self, is_host: bool) -> int:
        """Gives the bytes that the largest tile takes: inputs, results, temporaries and the kernels' scratch memory."""
        config = self.config
        width = config.width
        hidden = config.ffn_width
        cell_area = self.cell**2
        patches = self.most_tokens * cell_area
        merged_width = width * cell_area
        pixels = 3 * self.patch**2
        outputs = -(-self.output_width // cell_area)
        # These count floats, for the patch embedding, attention, the MLP and the merger in turn.
        if is_host:
            per_patch = 3 * width + 2 * pixels, 8 * width, 4 * width + hidden, 3 * width + outputs
            band = max(BAND_ROWS * max(hidden, width, pixels), min(BAND_ROWS, self.most_tokens) * merged_width)
            fixed = (4 * band,) * 4
        else:  # XLA fuses less, holds a block of scores for each head, and may unpack a matrix
            padded = config.heads * padded_size(config.head_size)
            scores = 3 * config.heads * min(patches, BLOCK_ROWS) ** 2
            merger_rows = max(merged_width, self.output_width) if self.is_qwen else self.output_width
            per_patch = 7 * width + 3 * pixels, 4 * width + 5 * padded, 4 * width + 3 * hidden, 6 * width + 2 * outputs
            fixed = width * pixels, scores, width * hidden, merged_width * merger_rows
        return 4 * max(patches * (own + config.head_size) + rest for own, rest in zip(per_patch, fixed, strict=True))


def read_projector(
    header: Header, model_header: Header, min_tokens: int | None = None, max_tokens: int | None = None
) -> Projector:
    """Reads a projector's header. Without bounds on an image's tokens, the file's or the usual ones hold."""
    config = _read_config(header)
    kind = config.architecture
    patch = _size(header, "patch_size", most=256)
    image = _size(header, "image_size", least=patch, most=1 << 14)
    side = image // patch
    cell = _size(header, "spatial_merge_size" if kind == QWEN else "projector.scale_factor", 2, most=side)
    processor: QwenProcessor | SmolVLMProcessor
    if kind == QWEN:
        area = (patch * cell) ** 2
        own_least = max(1, _size(header, "image_min_pixels", _QWEN_MIN_TOKENS * area) // area)
        own_most = max(1, _size(header, "image_max_pixels", _QWEN_MAX_TOKENS * area) // area)
        processor = QwenProcessor(patch * cell, *_bounds(min_tokens, max_tokens, own_least, own_most))
    else:
        if side % cell:
            raise header.error(f"its tiles of {side} patches across do not divide into cells of {cell}")
        grid = Grid(side // cell, side // cell)
        if max_tokens is not None and max_tokens < grid.tokens:
            raise RequestError(f"image_max_tokens is {max_tokens}, but this projector needs at least {grid.tokens}")
        edge = _size(header, "preproc_image_size", 4 * image, most=SmolVLMProcessor.max_tiles_per_side * image)
        processor = SmolVLMProcessor(image, grid, edge, *_bounds(min_tokens, max_tokens, 1, MAX_TOKENS))
    mean = _colours(header, "image_mean")
    deviation = _colours(header, "image_std")
    if min(deviation) <= 0:
        raise header.error(f"clip.vision.image_std is {list(deviation)}, but must be positive")
    width = _shape(header, f"{_MERGERS[kind][-1]}.weight")[0]
    _require_match(header, model_header, width, processor)
    return Projector(header, config, processor, patch, cell, side, mean, deviation, width)


def _read_config(header: Header) -> Config:
    architecture = header.get("general.architecture", str)
    if architecture != "clip":
        raise header.error(f"not a projector but a {architecture!r:.60} model; a projector's name has mmproj in it")
    if not header.get("clip.has_vision_encoder", bool, False):
        raise header.error("this projector has no encoder for images")
    kind = header.get("clip.projector_type", str, "") or header.get("clip.vision.projector_type", str, "mlp")
    if kind not in _MERGERS:
        raise header.error(f"projectors of the type {kind!r:.60} are not supported; known: {', '.join(_MERGERS)}")
    if any(name.startswith("v.deepstack.") for name in header.tensors):
        raise header.error("this projector has deepstack layers, as those of Qwen3-VL do, and they are not supported")
    if not header.get("clip.use_gelu", bool, False):
        raise header.error("this projector's activation is not GELU, which is the only one supported")
    width = _size(header, "embedding_length")
    heads = _size(header, "attention.head_count")
    if width % (heads * (4 if kind == QWEN else 1)):
        raise header.error(f"a width of {width} does not divide into {heads} heads of a valid size")
    refuse_unsupported_projector_keys(header, heads, width // heads)
    return Config(
        architecture=kind,
        vocab_size=0,
        context_length=0,
        width=width,
        ffn_width=math.prod(_shape(header, "v.blk.0.ffn_up.weight")) // width,  # older files give a wrong one in a key
        heads=heads,
        kv_heads=heads,
        head_size=width // heads,
        norm_epsilon=read_epsilon(header, "clip.vision.attention.layer_norm_epsilon"),
        recurrent=(False,) * _size(header, "block_count", most=MAX_BLOCKS),
        draft_blocks=0,
        delta=None,
        experts=None,
    )


def _require_match(header: Header, model: Header, width: int, processor: QwenProcessor | SmolVLMProcessor) -> None:
    other = f"a projector for another model than {model.path.name}"
    wanted = read_size(model, "embedding_length")
    if width != wanted:
        raise header.error(f"{other}: it gives rows of {width:,} numbers, and the model takes {wanted:,}")
    for token in (processor.placeholder, *processor.markers):
        if token not in model.get("tokenizer.ggml.tokens", list):
            raise header.error(f"{other}, whose vocabulary lacks {token}")


def _bounds(least: int | None, most: int | None, own_least: int, own_most: int) -> tuple[int, int]:
    """Gives an image's least and most tokens. A user's bound moves the projector's other one, if it is in the way."""
    if least is not None and most is not None and least > most:
        raise RequestError(f"image_min_tokens ({least}) is more than image_max_tokens ({most})")
    for name, bound in ("image_min_tokens", least), ("image_max_tokens", most):
        if bound is not None and bound > MAX_TOKENS:
            raise RequestError(f"{name} is {bound:,}, over the limit of {MAX_TOKENS:,}")
    most = most or max(min(own_most, MAX_TOKENS), least or 1)
    return least or min(own_least, most), most


def _size(header: Header, key: str, default: int | None = None, least: int = 1, most: int = 2**31 - 1) -> int:
    return read_size(header, f"vision.{key}", default, least, most)


def _shape(header: Header, name: str) -> tuple[int, ...]:
    if name not in header.tensors:
        raise header.error(f"tensor {name!r} is missing")
    return header.tensors[name].shape


def _colours(header: Header, key: str) -> tuple[float, ...]:
    values = header.get(f"clip.vision.{key}", np.ndarray)
    if len(values) != 3 or not np.isfinite(values).all():
        raise header.error(f"clip.vision.{key} should be three numbers, for red, green and blue")
    return tuple(map(float, values))


def _is_matrix(tensor: Tensor) -> bool:
    return len(tensor.shape) == 2 and tensor.name != "v.position_embd.weight"


def _loaded_bytes(tensor: Tensor, matrix_bytes: MatrixBytes) -> int:
    format = tensor.format if _is_matrix(tensor) else PATCH_FORMAT
    if len(tensor.shape) > 1:
        return matrix_bytes(format, (tensor.shape[0], math.prod(tensor.shape[1:])))
    return format.size(tensor.shape[0])
