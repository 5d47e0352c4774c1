"""Whether tensor parallelism can divide a model among so many devices, and the sizes that each then has."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from jinfer.models.config import Config
from jinfer.models.sharding import COLUMNS, KVHeadAxis
from jinfer.models.tensors import TensorSpec, matrices_in


def local_config(config: Config, count: int) -> Config:
    """Gives the heads and widths of one of `count` devices."""
    kv_heads = KVHeadAxis("KV heads", config.kv_heads, query_heads=config.heads).local_units(count)
    local = replace(config, heads=config.heads // count, kv_heads=kv_heads, ffn_width=config.ffn_width // count)
    if config.delta:
        key_heads = config.delta.key_heads // count
        value_heads = config.delta.value_heads // count
        local = replace(local, delta=replace(config.delta, key_heads=key_heads, value_heads=value_heads))
    if config.experts:
        local = replace(local, experts=replace(config.experts, width=config.experts.width // count))
    return local


def refusal(tensors: Collection[TensorSpec], count: int) -> str | None:
    """Says why these tensors cannot be divided among so many devices, if they cannot."""
    if count > 1:
        for cause in _obstacles(tensors, count):
            return f"-sm tensor cannot split the model over {count} devices: {cause}; use -sm layer"
    return None


def _obstacles(tensors: Collection[TensorSpec], count: int) -> Iterator[str]:
    for axis in dict.fromkeys(axis for tensor in tensors for axis in tensor.sharding.axes):
        obstacle = axis.obstacle(count)
        if obstacle:
            yield obstacle
    names = {tensor.name for tensor in tensors}
    for matrix in matrices_in(tensors):
        if matrix.sharding.dimension != COLUMNS:
            continue
        bias = matrix.name.removesuffix(".weight") + ".bias"
        if matrix.sharding.collective is None and bias in names:
            yield f"each would add tensor {bias!r} to its part of a sum"
        columns = len(matrix.shard(count).runs[0][0])
        if columns % matrix.format.block_size:
            yield (
                f"tensor {matrix.name!r} would be split every {columns:,} columns, "
                f"but {matrix.format.name} has blocks of {matrix.format.block_size}"
            )
