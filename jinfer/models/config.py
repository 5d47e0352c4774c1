"""The sizes of a model, from its file's header."""

from dataclasses import dataclass

from jinfer.models.header_keys import refuse_unsupported_keys
from jinfer.weights.header import Header

MAX_BLOCKS = 4096
MAX_HEAD = 1 << 16  # of a count of heads, and of a head's size, so that a cache's bytes fit in 64 bits
TABLE = "per_layer_token_embd.weight"  # the embeddings of hashed n-grams
TABLE_SCALE = "per_layer_token_embd.scale"


@dataclass(frozen=True)
class DeltaSizes:
    """The sizes of a gated delta net."""

    key_heads: int
    value_heads: int
    head_size: int
    taps: int  # of its convolution

    @property
    def channels(self) -> int:
        return (2 * self.key_heads + self.value_heads) * self.head_size


@dataclass(frozen=True)
class ExpertSizes:
    """The sizes of an MoE's routed experts."""

    count: int
    used: int  # by each token
    width: int  # of each one's hidden layer


@dataclass(frozen=True)
class HyperSizes:
    """The sizes of hyper-connections, whose residual is several parallel streams."""

    count: int
    rank: int  # of the gates by which a sublayer reads them


@dataclass(frozen=True)
class IndexerSizes:
    """The sizes of sparse attention's indexer, which chooses among groups of neighbouring tokens."""

    heads: int
    head_size: int
    budget: int  # tokens that a query reads, beside those of its unfinished group
    groups: tuple[int, ...]  # for each block: the tokens in a group, or 0 where attention is dense


@dataclass(frozen=True)
class NgramSizes:
    """The sizes of the embeddings of hashed n-grams. Each order from 2 on has an equal share of the heads."""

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
        """The rows of the table, without its padding."""
        return max(modulus + offset for modulus, offset in zip(self.moduli, self.offsets, strict=True))

    @property
    def reach(self) -> int:
        """How many tokens back the convolution reads. Its taps lie `order` tokens apart."""
        return (self.taps - 1) * self.order


@dataclass(frozen=True)
class Config:
    """The sizes that a header gives. Users see it as `Model.config`, so its fields must stay."""

    architecture: str
    vocab_size: int
    context_length: int
    width: int
    ffn_width: int  # where there are experts, that of the shared one, or 0 without one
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


def read_size(header: Header, key: str, default: int | None = None, least: int = 1, most: int = 2**31 - 1) -> int:
    """Reads an integer from one of the architecture's own keys, and refuses one outside its bounds."""
    key = f"{header.get('general.architecture', str)}.{key}"
    value = header.get(key, int, default)
    if not least <= value <= most:
        raise header.error(f"{key} is {value}, outside {least} to {most:,}")
    return value


def read_epsilon(header: Header, key: str) -> float:
    value = header.get(key, float)
    if not 0 <= value <= 1:
        raise header.error(f"{key} is {value}, outside 0 to 1")
    return value


def read_experts(header: Header) -> ExpertSizes:
    count = read_size(header, "expert_count")
    used = read_size(header, "expert_used_count", most=count)
    return ExpertSizes(count, used, read_size(header, "expert_feed_forward_length"))


def read_config(header: Header, experts: ExpertSizes | None = None, shared_width: int = 0) -> Config:
    """Reads the sizes that every architecture has. One with `experts` also gives the width of its shared expert."""
    architecture = header.get("general.architecture", str)
    width = read_size(header, "embedding_length")
    heads = read_size(header, "attention.head_count", most=MAX_HEAD)
    blocks = read_size(header, "block_count", most=MAX_BLOCKS)
    kv_heads = read_size(header, "attention.head_count_kv", heads)
    if heads % kv_heads:
        raise header.error(f"{heads} heads cannot share {kv_heads} KV heads evenly")
    head_size = read_size(header, "attention.key_length", width // heads, most=MAX_HEAD)
    refuse_unsupported_keys(header, head_size, has_experts=experts is not None)
    draft_blocks = read_size(header, "nextn_predict_layers", 0, least=0, most=blocks - 1)
    return Config(
        architecture=architecture,
        vocab_size=len(header.get("tokenizer.ggml.tokens", list)),
        context_length=read_size(header, "context_length"),
        width=width,
        ffn_width=shared_width if experts else read_size(header, "feed_forward_length"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        norm_epsilon=read_epsilon(header, f"{architecture}.attention.layer_norm_rms_epsilon"),
        recurrent=(False,) * (blocks - draft_blocks),
        draft_blocks=draft_blocks,
        delta=None,
        experts=experts,
    )


def length_override(header: Header, tokens: int) -> str:
    """Gives the value of --override-kv that allows a conversation of at least so many tokens."""
    length = max(tokens, read_size(header, "context_length"))
    return f"{header.get('general.architecture', str)}.context_length=int:{length}"
