"""Tiny random vision towers on the language models of `tiny`. tests/expected/tiny_images.npz depends on every number.

Both kinds share one vocabulary: that of `tiny`, with MARKERS in place of its padding.
"""

import functools
import json

import numpy as np
from safetensors.numpy import load_file, save_file

from tests import tiny

QWEN, IDEFICS = KINDS = "qwen3vl_merger", "idefics3"
MARKERS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
MARKERS += ["<fake_token_around_image>", "<image>", "<global-img>"]
MARKERS += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
IDS = {text: id for id, text in enumerate(MARKERS, tiny.IM_END + 1)}
MEAN = [0.48, 0.46, 0.41]
DEVIATION = [0.27, 0.26, 0.28]

# As in the real ones, Qwen's heads are no multiple of a vector, and its ffn_down has no whole blocks of Q8_0.
# A token is 32 pixels a side. An Idefics3 tile is 64 pixels and 4 tokens, and an image has up to 2 x 2 and one more.
TOWERS = {
    QWEN: {"hidden_size": 96, "num_heads": 4, "depth": 2, "intermediate_size": 112, "num_position_embeddings": 36},
    IDEFICS: {"hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 96},
}
TOWERS[QWEN] |= {"patch_size": 16, "spatial_merge_size": 2}
TOWERS[IDEFICS] |= {"patch_size": 8, "image_size": 64}


def chat_template(kind):
    image = "<|vision_start|><|image_pad|><|vision_end|>" if kind == QWEN else "<image>"
    return (
        "{% for turn in messages %}{{ '<|im_start|>' + turn.role + '\\n' }}"
        "{% if turn.content is string %}{{ turn.content }}{% else %}{% for part in turn.content %}"
        f"{{{{ '{image}' if part.type == 'image' else part.text }}}}"
        "{% endfor %}{% endif %}{{ '<|im_end|>\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
    )


def files_in(folder):
    """Gives a function from a kind, a name in `tiny.MODELS` and a type to the paths of a model and its projector."""
    from jinfer.hub.convert import convert, convert_projector

    @functools.cache
    def make(kind=QWEN, name=None, type="f32"):
        name = name or ("qwen35" if kind == QWEN else "llama")
        own = folder / f"{kind}-{name}-{type}"
        convert(_language_model(own / "text", name, kind), own / "model.gguf", type)
        convert_projector(write_checkpoint(own / "whole", kind, name), own / "mmproj.gguf", type)
        return own / "model.gguf", own / "mmproj.gguf"

    return make


def with_markers(model, out, kind=QWEN):
    """A copy of any tiny GGUF model that takes the projector of a model as wide. Its drafters still fit."""
    from jinfer.weights.header import read_header
    from tests.edit import edited

    metadata = read_header(model).metadata
    tokens = list(metadata["tokenizer.ggml.tokens"])
    types = metadata["tokenizer.ggml.token_type"].tolist()
    for text, id in IDS.items():
        tokens[id] = text
        types[id] = types[tiny.IM_END]
    changes = {"ggml.tokens": tokens, "ggml.token_type": types, "chat_template": chat_template(kind)}
    return edited(model, out, {f"tokenizer.{key}": value for key, value in changes.items()})


def write_checkpoint(folder, kind, name, **changes):
    """The language model `name` with a tower, in the layout of transformers. `changes` are to the tower's sizes."""
    text = _read(_language_model(folder, name, kind), "config")
    vision = TOWERS[kind] | changes
    processor = {"image_mean": MEAN, "image_std": DEVIATION}
    if kind == QWEN:
        vision |= {"out_hidden_size": text["hidden_size"]}
        config = {f"{role}_token_id": IDS[f"<|{role}_pad|>"] for role in ("image", "video")}
        config |= {f"vision_{role}_token_id": IDS[f"<|vision_{role}|>"] for role in ("start", "end")}
        config = config | {"model_type": text["model_type"].removesuffix("_text")}
        inner = "model.language_model."
    else:
        config = {"model_type": kind, "scale_factor": 4, "image_token_id": IDS["<image>"]}
        inner = "model.text_model."
        processor |= {"size": {"longest_edge": 2 * vision["image_size"]}}
    config |= {"text_config": text, "vision_config": vision, "tie_word_embeddings": text["tie_word_embeddings"]}
    _write(folder, config=config, preprocessor_config=processor)
    weights = {key.replace("model.", inner, 1): x for key, x in load_file(folder / "model.safetensors").items()}
    tower = {f"model.{key}": x.astype(np.float32) for key, x in _tower(kind, vision, text["hidden_size"]).items()}
    save_file(weights | tower, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def _language_model(folder, name, kind):
    tiny.write_checkpoint(folder, name)
    tokenizer, settings = (_read(folder, stem) for stem in ("tokenizer", "tokenizer_config"))
    tokenizer["added_tokens"] += [tokenizer["added_tokens"][0] | {"id": id, "content": x} for x, id in IDS.items()]
    _write(folder, tokenizer=tokenizer, tokenizer_config=settings | {"chat_template": chat_template(kind)})
    return folder


def _tower(kind, config, out):
    rng = np.random.RandomState(3)
    weights = {}
    width = config["hidden_size"]
    hidden = config["intermediate_size"]
    patch = config["patch_size"]

    def layer(name, *shape, gain=1.0, bias=True):
        deviation = gain / np.sqrt(np.prod(shape[1:]))
        weights[f"{name}.weight"] = rng.normal(0, deviation, shape) if shape[1:] else rng.uniform(0.5, 1.5, shape)
        if bias:
            weights[f"{name}.bias"] = rng.normal(0, 0.3, shape[0])

    def blocks(module, count, attention, norm, linear):
        for block in (f"{module}.{index}" for index in range(count)):
            # A gain on queries and keys makes attention pick a few patches, so that errors in RoPE show.
            for name, rows in attention.items():
                layer(f"{block}.{name}", rows, width, gain=1.5)
            for number, shape in enumerate([(hidden, width), (width, hidden)], 1):
                layer(f"{block}.{norm}{number}", width)
                layer(f"{block}.mlp.{linear}{number}", *shape)

    if kind == QWEN:
        layer("visual.patch_embed.proj", width, 3, 2, patch, patch)
        layer("visual.pos_embed", config["num_position_embeddings"], width, gain=np.sqrt(width), bias=False)
        blocks("visual.blocks", config["depth"], {"attn.qkv": 3 * width, "attn.proj": width}, "norm", "linear_fc")
        layer("visual.merger.norm", width)
        layer("visual.merger.linear_fc1", 4 * width, 4 * width)
        layer("visual.merger.linear_fc2", out, 4 * width)
    else:
        positions = (config["image_size"] // patch) ** 2
        attention = ("q", "k", "v", "out")
        layer("vision_model.embeddings.patch_embedding", width, 3, patch, patch)
        layer("vision_model.embeddings.position_embedding", positions, width, gain=np.sqrt(width), bias=False)
        attention = {f"self_attn.{name}_proj": width for name in attention}
        blocks("vision_model.encoder.layers", config["num_hidden_layers"], attention, "layer_norm", "fc")
        layer("vision_model.post_layernorm", width)
        layer("connector.modality_projection.proj", out, 16 * width, bias=False)
    return weights


def _read(folder, stem):
    return json.loads((folder / f"{stem}.json").read_text())


def _write(folder, **contents):
    for stem, content in contents.items():
        (folder / f"{stem}.json").write_text(json.dumps(content, indent=1))
