"""The sizes of a model, from its file's header."""

import functools
import re
from dataclasses import dataclass

import numpy as np

from jinfer.models.header_keys import refuse_unsupported_keys
from jinfer.weights.header import Header, Tensor

MAX_BLOCKS = 4096
MAX_HEAD = 1 << 16  # of a count of heads, and of a head's size, so that a cache's bytes fit in 64 bits
TABLE, TABLE_SCALE = "per_layer_token_embd.weight", "per_layer_token_embd.scale"  # of hashed n-grams
_FLOATS = re.compile(r"(norm|ple_norm_\w+|conv1d|rope_freqs|(attn|ffn)_inject)\.weight$")


@dataclass(frozen=True)
class DeltaSizes:
    key_heads: int
    value_heads: int
    head_size: int
    taps: int

    @property
    def channels(self) -> int:
        return (2 * self.key_heads + self.value_heads) * self.head_size


@dataclass(frozen=True)
class ExpertSizes:
    count: int
    used: int
    width: int


@dataclass(frozen=True)
class HyperSizes:
    """Of a residual that is several parallel streams."""

    count: int
    rank: int  # of the gates by which a block reads them


@dataclass(frozen=True)
class IndexerSizes:
    """Of sparse attention, which chooses among groups of neighbouring tokens."""

    heads: int
    head_size: int
    budget: int  # tokens that a query reads, beside those of its unfinished group
    groups: tuple[int, ...]  # for each block: the tokens in a group, or 0 where attention is dense


@dataclass(frozen=True)
class NgramSizes:
    """Of the layer that adds embeddings of hashed n-grams. Each order from 2 on has an equal share of the heads."""

    layer: int
    multipliers: tuple[int, ...]  # for the token, and for each of those before it
    moduli: tuple[int, ...]  # for each head: its rows of the table
    offsets: tuple[int, ...]  # and the first of them
    head_size: int
    taps: int
    boundary: int  # the token past which no n-gram reaches back

    @property
    def order(self) -> int:
        return len(self.multipliers)

    @property
    def rows(self) -> int:
        """Of the table, without its padding."""
        return max(modulus + offset for modulus, offset in zip(self.moduli, self.offsets, strict=True))

    @property
    def reach(self) -> int:
        """Of the convolution, whose taps lie `order` tokens apart."""
        return (self.taps - 1) * self.order


@dataclass(frozen=True)
class Config:
    architecture: str
    vocab_size: int
    context_length: int
    width: int
    ffn_width: int  # of the shared expert, where there are experts
    heads: int
    kv_heads: int
    head_size: int
    norm_epsilon: float
    recurrent: tuple[bool, ...]  # for each layer: whether it is a delta net, rather than attention
    draft_blocks: int  # MTP blocks after the layers
    delta: DeltaSizes | None
    experts: ExpertSizes | None
    streams: HyperSizes | None = None
    indexer: IndexerSizes | None = None
    ngrams: NgramSizes | None = None

    @property
    def layers(self) -> int:
        return len(self.recurrent)

    @property
    def residual_width(self) -> int:
        return self.width * (self.streams.count if self.streams else 1)

    def group_of(self, block: int) -> int:
        """The tokens in a group of that block's sparse attention, or 0 if it is dense."""
        return self.indexer.groups[block] if self.indexer else 0


def read_size(header: Header, key: str, default: int | None = None, least: int = 1, most: int = 2**31 - 1) -> int:
    """The value of one of the architecture's own keys."""
    key = f"{header.get('general.architecture', str)}.{key}"
    if not least <= (value := header.get(key, int, default)) <= most:
        raise header.error(f"{key} is {value}, outside {least} to {most:,}")
    return value


def read_epsilon(header: Header, key: str) -> float:
    if not 0 <= (value := header.get(key, float)) <= 1:
        raise header.error(f"{key} is {value}, outside 0 to 1")
    return value


def read_config(header: Header, hybrid: bool = False, mixture: bool = False) -> Config:
    architecture, size = header.get("general.architecture", str), functools.partial(read_size, header)
    small = functools.partial(size, most=MAX_HEAD)
    width, heads, blocks = size("embedding_length"), small("attention.head_count"), size("block_count", most=MAX_BLOCKS)
    if heads % (kv_heads := size("attention.head_count_kv", heads)):
        raise header.error(f"{heads} heads cannot share {kv_heads} KV heads evenly")
    head_size = small("attention.key_length", width // heads)
    refuse_unsupported_keys(header, head_size, mixture)
    layers = blocks - size("nextn_predict_layers", 0, least=0, most=blocks - 1)
    recurrent, delta, experts = np.zeros(layers, bool), None, None
    if hybrid:
        by_interval = np.arange(1, layers + 1) % size("full_attention_interval", 4) != 0
        recurrent = header.get(f"{architecture}.attention.recurrent_layers", np.ndarray, by_interval)[:layers]
        if len(recurrent) < layers:
            raise header.error(f"attention.recurrent_layers names {len(recurrent)} of {layers} layers")
        delta = DeltaSizes(
            *(small(f"ssm.{key}") for key in ("group_count", "time_step_rank", "state_size", "conv_kernel"))
        )
    if mixture:
        count = size("expert_count")
        experts = ExpertSizes(count, size("expert_used_count", most=count), size("expert_feed_forward_length"))
    return Config(
        architecture=architecture,
        vocab_size=len(header.get("tokenizer.ggml.tokens", list)),
        context_length=size("context_length"),
        width=width,
        ffn_width=size("expert_shared_feed_forward_length" if mixture else "feed_forward_length"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        norm_epsilon=read_epsilon(header, f"{architecture}.attention.layer_norm_rms_epsilon"),
        recurrent=tuple(map(bool, recurrent)),
        draft_blocks=blocks - layers,
        delta=delta,
        experts=experts,
    )


def length_override(header: Header, tokens: int) -> str:
    """Gives the value of --override-kv that allows a conversation of at least so many tokens."""
    length = max(tokens, read_size(header, "context_length"))
    return f"{header.get('general.architecture', str)}.context_length=int:{length}"


def trunk_tensors(header: Header, config: Config) -> list[Tensor]:
    """The tensors that running the model loads: all but those of MTP blocks, and a table that stays in the file."""
    drafting = tuple(f"blk.{config.layers + index}." for index in range(config.draft_blocks))
    left_out = (*drafting, TABLE, TABLE_SCALE) if config.ngrams else drafting
    return [tensor for name, tensor in header.tensors.items() if not name.startswith(left_out)]


def head_name(header: Header) -> str:
    """The head's matrix, which is the embedding if it is tied."""
    return "output.weight" if "output.weight" in header.tensors else "token_embd.weight"


def is_matrix(name: str) -> bool:
    """Whether the tensor of this name is multiplied by, or looked up in."""
    return name.endswith(".weight") and not _FLOATS.search(name)
