"""Converts a folder of safetensors to one GGUF file."""

import math
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType

from jinfer.errors import ModelError
from jinfer.hub.architectures import ARCHITECTURES, EMBEDDING, HEAD, Weight
from jinfer.hub.checkpoint import Config, Stored, read_tensors
from jinfer.hub.files import replacing, require_room, writing
from jinfer.hub.progress import progress
from jinfer.hub.targets import CONVERTER_VERSION, TYPES
from jinfer.hub.vocabulary import add_vocabulary

SLICE = 1 << 22  # values converted at a time
_LARGEST = {"F16": 65504, "Q8_0": 65504 * 127, "Q4_0": 65504 * 8}  # a block's scale is an F16


@dataclass(frozen=True)
class _Tensor:
    weight: Weight
    values: Stored | np.ndarray
    type: GGMLQuantizationType

    @property
    def nbytes(self) -> int:
        return math.prod(gguf.quant_shape_to_byte_shape(self.weight.shape, self.type))


def convert(source: Path, out: Path, type: str) -> None:
    """Writes the checkpoint in the folder `source` to `out`, with matrices of the given type."""
    if (type := type.lower()) not in TYPES:
        raise ModelError(f"cannot convert to {type!r}; the types are {', '.join(TYPES)}")
    config = Config.read(source / "config.json")
    writer, weights = describe(config)
    tensors = _match(config, weights, GGMLQuantizationType[type.upper()])
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if type == "f32" else f"MOSTLY_{type.upper()}"])
    for tensor in tensors:
        writer.add_tensor_info(tensor.weight.name, tensor.weight.shape, np.dtype("f4"), tensor.nbytes, tensor.type)
    size = sum(tensor.nbytes for tensor in tensors)
    with writing(out):
        if out.exists() and any(isinstance(t.values, Stored) and out.samefile(t.values.path) for t in tensors):
            raise ModelError(f"cannot write {out}: it is part of the checkpoint")

    with replacing(out) as temporary:
        require_room(out, size)
        with closing(writer):
            writer.write_header_to_file(temporary)
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
        # The writer takes only whole tensors, so the data is appended here.
        with temporary.open("ab") as file, progress(f"Converting to {out.name}", size) as advance:
            for tensor in tensors:
                writer.write_padding(file, file.tell())
                for data in _encode(tensor, source):
                    advance(file.write(data.data))
            writer.write_padding(file, file.tell())


def describe(config: Config) -> tuple[gguf.GGUFWriter, list[Weight]]:
    """The metadata and the tensors of the file to be. This needs no weights, so it can refuse before a download."""
    if (kind := config.get("model_type", str)) not in ARCHITECTURES:
        raise config.error(f"cannot convert the architecture {kind!r}; known: {', '.join(ARCHITECTURES)}")
    if config.values.get("quantization_config"):
        raise config.error("the checkpoint is already quantized; convert the original, or use a GGUF file")
    architecture, list_weights = ARCHITECTURES[kind]
    writer = gguf.GGUFWriter(None, architecture)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_uint32("jinfer.converter_version", CONVERTER_VERSION)
    weights = list(list_weights(writer, config))
    add_vocabulary(writer, config, next(weight.shape[0] for weight in weights if weight.name == EMBEDDING))
    return writer, weights


def _match(config: Config, weights: list[Weight], matrix_type: GGMLQuantizationType) -> list[_Tensor]:
    """Pairs each weight with its values. Nothing may be missing or left over."""
    folder = config.path.parent
    stored = read_tensors(folder)
    tied = config.get("tie_word_embeddings", bool, False)
    tensors: dict[str, _Tensor] = {}
    for weight in weights:
        values = stored.pop(weight.source, None) if isinstance(weight.source, str) else weight.source
        # A tied checkpoint may store its head anyway. As in transformers, one that differs is used.
        if weight.name == HEAD and tied and (values is None or _equal(values, tensors[EMBEDDING].values)):
            continue
        if values is None:
            raise ModelError(f"{folder}: tensor {weight.source!r} is missing")
        if values.shape != weight.shape:
            raise config.error(f"it implies the shape {weight.shape} for {weight.source!r}, which has {values.shape}")
        type = matrix_type if len(weight.shape) > 1 else GGMLQuantizationType.F32
        if weight.shape[-1] % gguf.GGML_QUANT_SIZES[type][0]:
            type = GGMLQuantizationType.F16
        tensors[weight.name] = _Tensor(weight, values, type)
    # Old checkpoints store RoPE's frequencies, which follow from the config.
    if unknown := [name for name in stored if not name.endswith(".rotary_emb.inv_freq")]:
        raise ModelError(f"{folder}: tensor {unknown[0]!r} has no place in a {config.values['model_type']} model")
    return list(tensors.values())


def _slices(values: Stored | np.ndarray) -> Iterator[np.ndarray]:
    step = max(1, SLICE // math.prod(values.shape[1:]))
    return (values[row : row + step].astype(np.float32) for row in range(0, values.shape[0], step))


def _equal(first: Stored | np.ndarray, second: Stored | np.ndarray) -> bool:
    return first.shape == second.shape and all(map(np.array_equal, _slices(first), _slices(second)))


def _encode(tensor: _Tensor, source: Path) -> Iterator[np.ndarray]:
    weight = tensor.weight
    for rows in _slices(weight.rearrange(tensor.values[:]) if weight.rearrange else tensor.values):
        largest = float(np.abs(rows).max())
        if not math.isfinite(largest):
            raise ModelError(f"{source}: tensor {weight.source!r} holds values that are not finite")
        if largest > _LARGEST.get(tensor.type.name, math.inf):
            raise ModelError(f"{source}: tensor {weight.source!r} overflows {tensor.type.name}; convert to bf16")
        with np.errstate(all="ignore"):  # a block of subnormals overflows on the way to its scale of zero
            data = gguf.quantize(rows, tensor.type)
        yield np.ascontiguousarray(data)
