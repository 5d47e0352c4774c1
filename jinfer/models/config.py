"""The sizes of a model, from its file's header."""

from dataclasses import dataclass

from jinfer.weights.header import Header


@dataclass(frozen=True)
class Config:
    architecture: str
    vocab_size: int
    context_length: int
    layers: int
    width: int
    ffn_width: int
    heads: int
    kv_heads: int
    head_size: int
    norm_epsilon: float


def read_config(header: Header) -> Config:
    architecture = header.get("general.architecture", str)

    def size(key: str, default: int | None = None) -> int:
        if (value := header.get(f"{architecture}.{key}", int, default)) <= 0:
            raise header.error(f"{architecture}.{key} is {value}")
        return value

    width, heads = size("embedding_length"), size("attention.head_count")
    config = Config(
        architecture=architecture,
        vocab_size=len(header.get("tokenizer.ggml.tokens", list)),
        context_length=size("context_length"),
        layers=size("block_count"),
        width=width,
        ffn_width=size("feed_forward_length"),
        heads=heads,
        kv_heads=size("attention.head_count_kv", heads),
        head_size=size("attention.key_length", width // heads),
        norm_epsilon=header.get(f"{architecture}.attention.layer_norm_rms_epsilon", float),
    )
    if config.heads % config.kv_heads:
        raise header.error(f"{config.heads} heads cannot share {config.kv_heads} KV heads evenly")
    return config
