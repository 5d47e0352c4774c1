"""Converts a folder of safetensors to a GGUF file, and its vision encoder to another."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType

from jinfer.errors import ModelError
from jinfer.hub.checkpoint import HASH_LISTS, HFConfig, StoredTensor, read_tensors
from jinfer.hub.converters.projector import describe_projector, language_config, split_tensors
from jinfer.hub.converters.registry import ARCHITECTURES, text_config
from jinfer.hub.converters.sampling import add_sampling_defaults
from jinfer.hub.converters.tokenizer import add_tokenizer
from jinfer.hub.files import writing
from jinfer.hub.targets import CONVERTER_VERSION, TYPES, projector_type
from jinfer.hub.weights import EMBEDDING, HEAD, Shape, Values, Weight, locate
from jinfer.hub.writer import write_gguf

SLICE = 1 << 22  # values converted at a time
_LARGEST = {"F16": 65504, "Q8_0": 65504 * 127, "Q4_0": 65504 * 8}  # a block's scale is an F16


@dataclass(frozen=True)
class _Tensor:
    weight: Weight
    values: Values
    type: GGMLQuantizationType


def convert(source: Path, out: Path, type: str) -> None:
    """Writes the checkpoint in the folder `source` to `out`, with matrices of the given type."""
    type = type.lower()
    if type not in TYPES:
        raise ModelError(f"cannot convert to {type!r}; the types are {', '.join(TYPES)}")
    config = text_config(language_config(HFConfig.read(source / "config.json")))
    stored, _ = split_tensors(read_tensors(source))
    # Fine-tuning tends to drop the MTP block and keep its setting, so the tensors decide.
    config.values["mtp_num_hidden_layers"] = int(any(name.startswith("mtp.") for name in stored))
    hashes = [name for name in stored if name.endswith(HASH_LISTS) and len(stored[name].shape) == 1]
    config.values["hash_lists"] = {name: stored.pop(name)[:].tolist() for name in hashes}
    writer, weights = describe(config)
    _write(writer, weights, config, stored, out, type)


def has_vision_encoder(source: Path) -> bool:
    """Whether a checkpoint has one. Fine-tuning may drop it and keep its settings, so the tensors decide."""
    if "vision_config" not in HFConfig.read(source / "config.json").values:
        return False
    _, vision = split_tensors(read_tensors(source))
    return bool(vision)


def convert_projector(source: Path, out: Path, type: str) -> None:
    """Writes the vision encoder of the checkpoint in `source` to `out`, to go with a model of the given type."""
    config = HFConfig.read(source / "config.json")
    writer = _writer("clip")
    _, stored = split_tensors(read_tensors(source))
    _write(writer, list(describe_projector(writer, config)), config, stored, out, projector_type(type))


def _write(
    writer: gguf.GGUFWriter,
    weights: list[Weight],
    config: HFConfig,
    stored: dict[str, StoredTensor],
    out: Path,
    type: str,
) -> None:
    tensors = _match(config, weights, stored, GGMLQuantizationType[type.upper()])
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if type == "f32" else f"MOSTLY_{type.upper()}"])
    with writing(out):
        if out.exists() and any(map(out.samefile, {tensor.path for tensor in stored.values()})):
            raise ModelError(f"cannot write {out}: it is part of the checkpoint")
    contents = [(tensor.weight, tensor.type, _encode(tensor, config.path.parent)) for tensor in tensors]
    write_gguf(writer, out, contents, "Converting to")


def describe(config: HFConfig) -> tuple[gguf.GGUFWriter, list[Weight]]:
    """Returns the output's metadata and list of tensors. It needs no weights, so it can refuse before a download."""
    config = text_config(language_config(config))
    architecture, list_weights = ARCHITECTURES[config.values["model_type"]]
    writer = _writer(architecture)
    weights = list(list_weights(writer, config))
    embedding = next(weight for weight in weights if weight.name == EMBEDDING)
    add_tokenizer(writer, config, size=embedding.shape[0])
    add_sampling_defaults(writer, config)
    return writer, weights


def stored_type(weight: Weight, matrix_type: GGMLQuantizationType) -> GGMLQuantizationType:
    """Chooses a tensor's type. Vectors are F32, and rows that are not whole quantization blocks are F16."""
    if weight.always_f32 or len(weight.shape) == 1:
        return GGMLQuantizationType.F32
    block_size, _ = gguf.GGML_QUANT_SIZES[matrix_type]
    return GGMLQuantizationType.F16 if weight.shape[-1] % block_size else matrix_type


def _writer(architecture: str) -> gguf.GGUFWriter:
    writer = gguf.GGUFWriter(None, architecture)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_uint32("jinfer.converter_version", CONVERTER_VERSION)
    return writer


def _match(
    config: HFConfig, weights: list[Weight], stored: dict[str, StoredTensor], matrix_type: GGMLQuantizationType
) -> list[_Tensor]:
    """Pairs each weight with its values. Nothing may be missing or left over."""
    folder = config.path.parent
    unused = dict(stored)

    def take(name: str, shape: Shape) -> StoredTensor:
        if name not in stored:
            raise ModelError(f"{folder}: tensor {name!r} is missing")
        if stored[name].shape != shape:
            raise config.error(f"it implies the shape {shape} for {name!r}, which has {stored[name].shape}")
        return unused.pop(name, stored[name])

    tensors: dict[str, _Tensor] = {}
    for weight in weights:
        tied = weight.name == HEAD and config.values["tie_word_embeddings"]
        if tied and weight.source not in stored:
            continue
        values = locate(weight, stored, take)
        # A tied checkpoint may store its head anyway. As in transformers, one that differs is used.
        if tied and all(map(np.array_equal, _slices(values), _slices(tensors[EMBEDDING].values))):
            continue
        tensors[weight.name] = _Tensor(weight, values, stored_type(weight, matrix_type))
    # Old checkpoints store RoPE's frequencies, which follow from the config.
    unknown = [name for name in unused if not name.endswith(".rotary_emb.inv_freq")]
    if unknown:
        raise ModelError(f"{folder}: tensor {unknown[0]!r} has no place in a {config.values['model_type']} model")
    return list(tensors.values())


def _slices(values: Values) -> Iterator[np.ndarray]:
    step = max(1, SLICE // math.prod(values.shape[1:]))
    return (values[row : row + step].astype(np.float32) for row in range(0, values.shape[0], step))


def _encode(tensor: _Tensor, source: Path) -> Iterator[np.ndarray]:
    """Yields a tensor's data in its output type, a slice at a time."""
    weight = tensor.weight
    values = weight.rearrange(tensor.values[:]) if weight.rearrange else tensor.values
    for rows in _slices(values):
        largest = float(np.abs(rows).max())
        if not math.isfinite(largest):
            raise ModelError(f"{source}: tensor {weight.source!r} holds values that are not finite")
        if largest > _LARGEST.get(tensor.type.name, math.inf):
            raise ModelError(f"{source}: tensor {weight.source!r} overflows {tensor.type.name}; convert to bf16")
        with np.errstate(all="ignore"):  # a block of subnormals overflows on the way to its scale of zero
            data = gguf.quantize(rows, tensor.type)
        yield np.ascontiguousarray(data)
