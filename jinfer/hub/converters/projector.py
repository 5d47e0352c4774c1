"""Converts a checkpoint's vision encoder and projector, which GGUF keeps in a separate mmproj file."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from gguf import GGUFWriter

from jinfer.hub.checkpoint import HFConfig, StoredTensor
from jinfer.hub.converters.layers import matrix, norm, prefixed, with_bias
from jinfer.hub.weights import Weight
from jinfer.models.config import MAX_BLOCKS

_IDEFICS = "idefics3", "smolvlm"  # model_type in config.json; any other with vision has Qwen's encoder
_PREFIXES = "visual.", "vision_model.", "connector."


def language_config(config: HFConfig) -> HFConfig:
    """Returns the config with the language model's type. Only Idefics3 wraps one of another type."""
    if config.values.get("model_type") not in _IDEFICS:
        return config
    text = {"model_type": "llama"} | config.get("text_config", dict)
    return HFConfig(config.path, config.values | {"model_type": text["model_type"]})


def split_tensors(stored: dict[str, StoredTensor]) -> tuple[dict[str, StoredTensor], dict[str, StoredTensor]]:
    """Returns the language model's tensors, named as in a text-only checkpoint, and the vision encoder's."""
    text = {}
    vision = {}
    for name, tensor in stored.items():
        short = name.removeprefix("model.")
        if short.startswith(_PREFIXES):
            vision[short] = tensor
        else:
            text[name.replace("language_model.", "").replace("text_model.", "")] = tensor
    return text, vision


def describe_projector(writer: GGUFWriter, config: HFConfig) -> Iterator[Weight]:
    """Writes the keys of the projector that goes with a checkpoint's config, and lists its tensors."""
    vision = HFConfig(config.path, config.get("vision_config", dict))
    processor = _image_processor(config.path.parent)
    activation = vision.get("hidden_act", str, "gelu_pytorch_tanh")
    if activation != "gelu_pytorch_tanh":
        raise config.error(f"the vision encoder's activation {activation!r} is not supported, only gelu_pytorch_tanh")
    writer.add_type("mmproj")
    writer.add_bool("clip.has_vision_encoder", True)
    writer.add_bool("clip.use_gelu", True)
    writer.add_float32("clip.vision.attention.layer_norm_epsilon", vision.get("layer_norm_eps", float, 1e-6))
    for key in "image_mean", "image_std":
        values = processor.get(key, list, [0.5] * 3)
        if len(values) != 3 or not all(type(value) in (int, float) and abs(value) < 1e6 for value in values):
            raise processor.error(f"{key!r} should be three numbers, not {values!r:.60}")
        writer.add_array(f"clip.vision.{key}", list(map(float, values)))
    if config.values["model_type"] in _IDEFICS:
        return _idefics(writer, config, vision, processor)
    return _qwen(writer, vision)


def _image_processor(folder: Path) -> HFConfig:
    """Reads the image processor's settings. Since transformers 5, they may lie among the processor's."""
    joint = HFConfig.read(folder / "processor_config.json", optional=True)
    own = joint.get("image_processor", dict, {})
    if own:
        return HFConfig(joint.path, own)
    return HFConfig.read(folder / "preprocessor_config.json", optional=True)


def _qwen(writer: GGUFWriter, vision: HFConfig) -> Iterator[Weight]:
    if vision.get("deepstack_visual_indexes", list, []):
        raise vision.error("a vision encoder with deepstack layers is not supported")
    width = vision.get("hidden_size", int, 1152)
    hidden = vision.get("intermediate_size", int, 4304)
    patch = vision.count("patch_size", 256)
    merge = vision.get("spatial_merge_size", int, 2)
    positions = vision.get("num_position_embeddings", int, 2304)
    text_width = vision.get("out_hidden_size", int)
    layers = vision.count("depth", MAX_BLOCKS)
    if math.isqrt(positions) ** 2 != positions:
        raise vision.error(f"num_position_embeddings is {positions}, which is not a square")
    writer.add_string("clip.projector_type", "qwen3vl_merger")
    sizes = {
        "embedding_length": width,
        "feed_forward_length": hidden,
        "block_count": layers,
        "attention.head_count": vision.get("num_heads", int, 16),
        "patch_size": patch,
        "image_size": math.isqrt(positions) * patch,
        "projection_dim": text_width,
        "spatial_merge_size": merge,
    }
    _add_sizes(writer, sizes)
    writer.add_array("clip.vision.is_deepstack_layers", [False] * layers)

    # The checkpoint embeds the patches of two frames with one kernel, and GGUF has a kernel for each frame.
    kernel = Weight("v.patch_embd.weight", "visual.patch_embed.proj.weight", (width, 3, patch, patch), always_f32=True)
    kernel = replace(kernel, stored_shape=(width, 3, 2, patch, patch))
    yield replace(kernel, rearrange=lambda frames: frames[:, :, 0])
    yield replace(kernel, name="v.patch_embd.weight.1", rearrange=lambda frames: frames[:, :, 1])
    yield Weight("v.patch_embd.bias", "visual.patch_embed.proj.bias", (width,))
    yield Weight("v.position_embd.weight", "visual.pos_embed.weight", (positions, width), always_f32=True)
    layer = [
        matrix("attn_qkv", "attn.qkv", 3 * width, width),
        matrix("attn_out", "attn.proj", width, width),
        norm("ln1", "norm1", width),
        norm("ln2", "norm2", width),
        matrix("ffn_up", "mlp.linear_fc1", hidden, width),
        matrix("ffn_down", "mlp.linear_fc2", width, hidden),
    ]
    yield from _layers_with_biases(layers, "visual.blocks", layer)
    merged = width * merge**2
    yield from with_bias(norm("v.post_ln", "visual.merger.norm", width))
    yield from with_bias(matrix("mm.0", "visual.merger.linear_fc1", merged, merged))
    yield from with_bias(matrix("mm.2", "visual.merger.linear_fc2", text_width, merged))


def _idefics(writer: GGUFWriter, config: HFConfig, vision: HFConfig, processor: HFConfig) -> Iterator[Weight]:
    # Published configs leave out what equals the defaults of transformers.
    width = vision.get("hidden_size", int, 1152)
    hidden = vision.get("intermediate_size", int, 3072)
    patch = vision.get("patch_size", int, 32)
    image = vision.get("image_size", int, 224)
    merge = config.get("scale_factor", int, 2)
    text_width = HFConfig(config.path, config.get("text_config", dict)).get("hidden_size", int)
    layers = vision.get("num_hidden_layers", int, 12)
    if layers > MAX_BLOCKS:
        raise config.error(f"the vision encoder has {layers:,} layers, over the limit of {MAX_BLOCKS:,}")
    edge = HFConfig(processor.path, processor.get("size", dict, {})).get("longest_edge", int, 4 * image)
    writer.add_string("clip.projector_type", "idefics3")
    sizes = {
        "embedding_length": width,
        "feed_forward_length": hidden,
        "block_count": layers,
        "attention.head_count": vision.get("num_attention_heads", int, 16),
        "patch_size": patch,
        "image_size": image,
        "projection_dim": text_width,
        "projector.scale_factor": merge,
        "preproc_image_size": edge if processor.get("do_image_splitting", bool, True) else image,
    }
    _add_sizes(writer, sizes)

    patches = "vision_model.embeddings.patch_embedding"
    positions = "vision_model.embeddings.position_embedding"
    yield from with_bias(Weight("v.patch_embd.weight", f"{patches}.weight", (width, 3, patch, patch), always_f32=True))
    yield Weight("v.position_embd.weight", f"{positions}.weight", ((image // patch) ** 2, width), always_f32=True)
    layer = [
        *[matrix(f"attn_{role}", f"self_attn.{role}_proj", width, width) for role in ("q", "k", "v", "out")],
        norm("ln1", "layer_norm1", width),
        norm("ln2", "layer_norm2", width),
        matrix("ffn_up", "mlp.fc1", hidden, width),
        matrix("ffn_down", "mlp.fc2", width, hidden),
    ]
    yield from _layers_with_biases(layers, "vision_model.encoder.layers", layer)
    yield from with_bias(norm("v.post_ln", "vision_model.post_layernorm", width))
    yield matrix("mm.model.fc", "connector.modality_projection.proj", text_width, width * merge**2)


def _add_sizes(writer: GGUFWriter, sizes: dict[str, int]) -> None:
    for key, size in sizes.items():
        writer.add_uint32(f"clip.vision.{key}", size)


def _layers_with_biases(count: int, module: str, layer: list[Weight]) -> Iterator[Weight]:
    for index in range(count):
        for weight in layer:
            yield from prefixed(f"v.blk.{index}", f"{module}.{index}", with_bias(weight))
