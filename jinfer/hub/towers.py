"""What a checkpoint's vision tower holds, and what a projector file calls it."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path

from gguf import GGUFWriter

from jinfer.hub.checkpoint import HFConfig, Stored
from jinfer.hub.weights import Shape, Weight
from jinfer.models.config import MAX_BLOCKS

_IDEFICS = "idefics3", "smolvlm"  # model_type in config.json; any other with a tower has Qwen's
_PREFIXES = "visual.", "vision_model.", "connector."


def language_config(config: HFConfig) -> HFConfig:
    """Idefics3 wraps a language model of another type."""
    if config.values.get("model_type") not in _IDEFICS:
        return config
    text = {"model_type": "llama"} | config.get("text_config", dict)
    return HFConfig(config.path, config.values | {"model_type": text["model_type"]})


def split_tensors(stored: dict[str, Stored]) -> tuple[dict[str, Stored], dict[str, Stored]]:
    """Those of the language model, named as in a text-only checkpoint, and those of the tower."""
    text, tower = {}, {}
    for name, tensor in stored.items():
        if (short := name.removeprefix("model.")).startswith(_PREFIXES):
            tower[short] = tensor
        else:
            text[name.replace("language_model.", "").replace("text_model.", "")] = tensor
    return text, tower


def tower(writer: GGUFWriter, config: HFConfig) -> Iterator[Weight]:
    """Writes the keys of the projector that goes with a checkpoint's config, and lists its tensors."""
    vision, processor = HFConfig(config.path, config.get("vision_config", dict)), _processor(config.path.parent)
    if (activation := vision.get("hidden_act", str, "gelu_pytorch_tanh")) != "gelu_pytorch_tanh":
        raise config.error(f"the tower's activation {activation!r} is not supported, only gelu_pytorch_tanh")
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


def _processor(folder: Path) -> HFConfig:
    """Since transformers 5, its settings for images may lie among the processor's."""
    joint = HFConfig.read(folder / "processor_config.json", optional=True)
    if own := joint.get("image_processor", dict, {}):
        return HFConfig(joint.path, own)
    return HFConfig.read(folder / "preprocessor_config.json", optional=True)


def _qwen(writer: GGUFWriter, vision: HFConfig) -> Iterator[Weight]:
    if vision.get("deepstack_visual_indexes", list, []):
        raise vision.error("a tower with deepstack layers is not supported")
    width, hidden = vision.get("hidden_size", int, 1152), vision.get("intermediate_size", int, 4304)
    patch, cell = vision.count("patch_size", 256), vision.get("spatial_merge_size", int, 2)
    positions, out = vision.get("num_position_embeddings", int, 2304), vision.get("out_hidden_size", int)
    blocks, joined = vision.count("depth", MAX_BLOCKS), width * cell**2
    if math.isqrt(positions) ** 2 != positions:
        raise vision.error(f"num_position_embeddings is {positions}, which is not a square")
    sizes = width, hidden, blocks, vision.get("num_heads", int, 16), patch, math.isqrt(positions) * patch, out
    _add_sizes(writer, "qwen3vl_merger", *sizes)
    writer.add_uint32("clip.vision.spatial_merge_size", cell)
    writer.add_array("clip.vision.is_deepstack_layers", [False] * blocks)

    def frame(name: str, index: int) -> Weight:
        source, stored = "visual.patch_embed.proj.weight", (width, 3, 2, patch, patch)
        return Weight(name, source, (width, 3, patch, patch), lambda both: both[:, :, index], stored, always_f32=True)

    yield from (frame("v.patch_embd.weight", 0), frame("v.patch_embd.weight.1", 1))
    yield Weight("v.patch_embd.bias", "visual.patch_embed.proj.bias", (width,))
    yield Weight("v.position_embd.weight", "visual.pos_embed.weight", (positions, width), always_f32=True)
    attention = {"attn_qkv": ("attn.qkv", (3 * width, width)), "attn_out": ("attn.proj", (width, width))}
    layers = attention | _rest_of_block(width, hidden, "norm{}".format, "mlp.linear_fc{}".format)
    yield from _blocks(blocks, "visual.blocks", layers)
    yield from _layer("v.post_ln", "visual.merger.norm", (width,))
    yield from _layer("mm.0", "visual.merger.linear_fc1", (joined, joined))
    yield from _layer("mm.2", "visual.merger.linear_fc2", (out, joined))


def _idefics(writer: GGUFWriter, config: HFConfig, vision: HFConfig, processor: HFConfig) -> Iterator[Weight]:
    # Published configs leave out what equals the defaults of transformers.
    width, hidden = vision.get("hidden_size", int, 1152), vision.get("intermediate_size", int, 3072)
    patch, image = vision.get("patch_size", int, 32), vision.get("image_size", int, 224)
    cell, out = config.get("scale_factor", int, 2), HFConfig(config.path, config.get("text_config", dict))
    if (blocks := vision.get("num_hidden_layers", int, 12)) > MAX_BLOCKS:
        raise config.error(f"the tower has {blocks:,} layers, over the limit of {MAX_BLOCKS:,}")
    sizes = width, hidden, blocks, vision.get("num_attention_heads", int, 16), patch, image, out.get("hidden_size", int)
    _add_sizes(writer, "idefics3", *sizes)
    writer.add_uint32("clip.vision.projector.scale_factor", cell)
    edge = HFConfig(processor.path, processor.get("size", dict, {})).get("longest_edge", int, 4 * image)
    writer.add_uint32(
        "clip.vision.preproc_image_size", edge if processor.get("do_image_splitting", bool, True) else image
    )

    patches, positions = (f"vision_model.embeddings.{kind}_embedding" for kind in ("patch", "position"))
    yield Weight("v.patch_embd.weight", f"{patches}.weight", (width, 3, patch, patch), always_f32=True)
    yield Weight("v.patch_embd.bias", f"{patches}.bias", (width,))
    yield Weight("v.position_embd.weight", f"{positions}.weight", ((image // patch) ** 2, width), always_f32=True)
    attention = {f"attn_{x}": (f"self_attn.{x}_proj", (width, width)) for x in ("q", "k", "v", "out")}
    layers = attention | _rest_of_block(width, hidden, "layer_norm{}".format, "mlp.fc{}".format)
    yield from _blocks(blocks, "vision_model.encoder.layers", layers)
    yield from _layer("v.post_ln", "vision_model.post_layernorm", (width,))
    yield Weight("mm.model.fc.weight", "connector.modality_projection.proj.weight", (sizes[-1], width * cell**2))


def _add_sizes(writer: GGUFWriter, kind: str, *sizes: int) -> None:
    writer.add_string("clip.projector_type", kind)
    keys = "embedding_length feed_forward_length block_count attention.head_count patch_size image_size projection_dim"
    for key, size in zip(keys.split(), sizes, strict=True):
        writer.add_uint32(f"clip.vision.{key}", size)


def _rest_of_block(
    width: int, hidden: int, norm: Callable[[int], str], linear: Callable[[int], str]
) -> dict[str, tuple[str, Shape]]:
    norms = {f"ln{number}": (norm(number), (width,)) for number in (1, 2)}
    return {**norms, "ffn_up": (linear(1), (hidden, width)), "ffn_down": (linear(2), (width, hidden))}


def _blocks(count: int, module: str, layers: dict[str, tuple[str, Shape]]) -> Iterator[Weight]:
    for index in range(count):
        for name, (source, shape) in layers.items():
            yield from _layer(f"v.blk.{index}.{name}", f"{module}.{index}.{source}", shape)


def _layer(name: str, source: str, shape: Shape) -> list[Weight]:
    return [Weight(f"{name}.weight", f"{source}.weight", shape), Weight(f"{name}.bias", f"{source}.bias", shape[:1])]
