"""How a tensor split cuts each tensor, from the headers alone. A tensor that the table does not name is replicated."""

import functools
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from jinfer.models.config import Config, is_matrix
from jinfer.ops.collectives import Collective
from jinfer.weights.header import Tensor


class _Axis(NamedTuple):
    """A logical axis: so many units of a size, of which each device has some runs."""

    units: int
    size: int
    runs: list[list[range]]


def _even(units: int, size: int, count: int, rounds: int = 1) -> _Axis:
    """Units are dealt out in equal runs, in so many rounds."""
    run = units // (count * rounds)
    firsts = [range(device * run, rounds * count * run, count * run or 1) for device in range(count)]
    return _Axis(units, size, [[range(first, first + run) for first in own] for own in firsts])


def _kv_heads(c: Config, count: int) -> _Axis:
    """Each device has those that its query heads read, and a head more than once if its groups would be uneven."""
    heads, group = c.heads // count, c.heads // c.kv_heads
    read = [range(device * heads, (device + 1) * heads, math.gcd(group, heads)) for device in range(count)]
    return _Axis(c.kv_heads, c.head_size, [[range(head // group, head // group + 1) for head in own] for own in read])


@functools.lru_cache(maxsize=32)  # a plan asks for every tensor of every layout that it tries
def _axes(c: Config, count: int) -> dict[str, _Axis]:
    axes = {
        "query heads": _even(c.heads, c.head_size, count),
        "gated query heads": _even(c.heads, c.head_size * (2 if c.delta else 1), count),
        "KV heads": _kv_heads(c, count),
        "feed-forward": _even(c.ffn_width, 1, count),
    }
    if d := c.delta:  # value head j reads key head j mod `key_heads`, and goes where that goes
        values = _even(d.value_heads, d.head_size, count, 1 if count == 1 else d.value_heads // d.key_heads)
        axes |= {
            "keys": _even(d.key_heads, d.head_size, count),
            "values": values,
            "value heads": values._replace(size=1),
        }
    return axes | ({"expert": _even(c.experts.width, 1, count)} if c.experts else {})


class _Role(NamedTuple):
    axes: tuple[str, ...]  # one after the other
    by_columns: bool = False
    join: Collective | None = None


def _rows(*axes: str) -> _Role:
    return _Role(axes)


def _columns(axis: str, join: Collective | None = Collective.SUM) -> _Role:
    return _Role((axis,), True, join)


_ROLES = {
    "attn_q": _rows("gated query heads"),
    **dict.fromkeys(["attn_k", "attn_v"], _rows("KV heads")),
    "attn_output": _columns("query heads"),
    **dict.fromkeys(["attn_qkv", "ssm_conv1d"], _rows("keys", "keys", "values")),
    "attn_gate": _rows("values"),
    **dict.fromkeys(["ssm_beta", "ssm_alpha", "ssm_a", "ssm_dt"], _rows("value heads")),
    "ssm_out": _columns("values"),
    **dict.fromkeys(["ffn_gate", "ffn_up", "ffn_gate_shexp", "ffn_up_shexp"], _rows("feed-forward")),
    "ffn_down": _columns("feed-forward"),
    "ffn_down_shexp": _columns("feed-forward", None),  # it is summed with the experts
    **dict.fromkeys(["ffn_gate_exps", "ffn_up_exps"], _rows("expert")),
    "ffn_gate_up_exps": _rows("expert", "expert"),
    "ffn_down_exps": _columns("expert"),
    **dict.fromkeys(
        ["token_embd", "output", "embed_tokens", "shared_head_head"], _Role(("vocabulary",), join=Collective.GATHER)
    ),
}
# Tensors whose rows are several matrices. In a delta net, `attn_qkv` is one.
_FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}
_NAME = re.compile(r"(?:blk\.(?P<layer>\d+)\.(?:nextn\.)?)?(?P<role>\w+)(?:\.weight|\.bias)?")


class Shard(NamedTuple):
    """One matrix or array, which is the `span` of an `axis` of a tensor, and the runs of it that each device holds.

    With runs for only one device, it is replicated.
    """

    axis: int  # -1 or -2
    span: range
    runs: list[list[range]]
    join: Collective | None = None

    @property
    def is_own(self) -> bool:
        return len(self.runs) > 1

    def is_contiguous(self, tensor: Tensor) -> bool:
        """Whether each device's part is one run of the file's bytes."""
        is_outermost = math.prod(tensor.shape[: self.axis]) == 1
        return self.runs == [[range(tensor.shape[self.axis])]] or (is_outermost and max(map(len, self.runs)) == 1)

    def bytes(self, tensor: Tensor, length: int) -> int:
        """Of such a length of the axis."""
        return tensor.format.size(length * (1 if self.axis == -1 else tensor.shape[-1]))

    def shape(self, tensor: Tensor) -> tuple[int, ...]:
        shape = list(tensor.shape)
        shape[self.axis] = sum(map(len, self.runs[0]))
        return tuple(shape)


def cuts_of(tensor: Tensor, config: Config, count: int) -> list[Shard]:
    """For a `count` of devices that `refusal` allows. A tensor of a wrong shape is left for loading to refuse."""
    roles, axis = _roles_of(tensor, config), -2 if tensor.name.endswith(".weight") and len(tensor.shape) > 1 else -1
    whole = [Shard(axis, range(tensor.shape[axis]), [[range(tensor.shape[axis])]])]
    if roles and roles[0].by_columns:
        roles, axis = roles if is_matrix(tensor.name) else [], -1  # its bias is added after the sum
    length, cuts = tensor.shape[axis], list[Shard]()
    axes = _axes(config, count) | ({} if length % count else {"vocabulary": _even(length, 1, count)})
    for role in roles:
        if not axes.keys() >= set(role.axes):
            return whole
        start = cuts[-1].span.stop if cuts else 0
        span, runs = _stack([axes[name] for name in role.axes], start)
        cuts.append(Shard(axis, span, runs, role.join if count > 1 else None))
    return cuts if cuts and cuts[-1].span.stop == length else whole


def part_shapes(tensor: Tensor, config: Config, count: int) -> list[tuple[int, ...]]:
    """The shape of each matrix or array that one device holds of a tensor."""
    return [cut.shape(tensor) for cut in cuts_of(tensor, config, count)]


def local_config(config: Config, count: int) -> Config:
    """The heads and widths of one device."""
    d, e = config.delta, config.experts
    return replace(
        config,
        heads=config.heads // count,
        kv_heads=len(_kv_heads(config, count).runs[0]),
        ffn_width=config.ffn_width // count,
        delta=d and replace(d, key_heads=d.key_heads // count, value_heads=d.value_heads // count),
        experts=e and replace(e, width=e.width // count),
    )


def refusal(config: Config, tensors: Iterable[Tensor], count: int) -> str | None:
    """Why these tensors cannot be split over so many devices."""
    cause = next(_obstacles(config, tensors, count), None) if count > 1 else None
    return cause and f"-sm tensor cannot split the model over {count} devices: {cause}; use -sm layer"


def parts_of(config: Config, tensors: Iterable[Tensor], count: int) -> int:
    """The count for a drafter on so many devices: one that does not divide is replicated."""
    return 1 if refusal(config, tensors, count) else count


def _obstacles(c: Config, tensors: Iterable[Tensor], count: int) -> Iterator[str]:
    sizes = {"attention heads": c.heads, "feed-forward columns": c.ffn_width}
    sizes |= {"delta-net key heads": c.delta.key_heads} if c.delta else {}
    sizes |= {"columns of an expert": c.experts.width} if c.experts else {}
    yield from (f"its {size:,} {what} do not divide by {count}" for what, size in sizes.items() if size % count)
    if c.delta and c.delta.value_heads % c.delta.key_heads:
        yield f"its {c.delta.value_heads} delta-net value heads do not divide among {c.delta.key_heads} key heads"
    for tensor in tensors:
        if tensor.name.endswith("ffn_down_shexp.bias"):
            yield f"each would add tensor {tensor.name!r} to its part of a sum"
        block = tensor.format.block_size
        for cut in cuts_of(tensor, c, count) if is_matrix(tensor.name) else ():
            if cut.axis == -1 and cut.is_own and (run := len(cut.runs[0][0])) % block:
                yield (
                    f"tensor {tensor.name!r} would be cut every {run:,} columns, "
                    f"but {tensor.format.name} has blocks of {block}"
                )


def _roles_of(tensor: Tensor, config: Config) -> list[_Role]:
    if not (name := _NAME.fullmatch(tensor.name)):
        return []
    layer, role = int(name["layer"] or 0), name["role"]
    is_single = role == "attn_qkv" and any(config.recurrent[layer : layer + 1])
    return [_ROLES[each] for each in ((role,) if is_single else _FUSED.get(role, (role,))) if each in _ROLES]


def _stack(axes: list[_Axis], start: int) -> tuple[range, list[list[range]]]:
    """Lays axes end to end from `start` on. Gives their span, and each device's runs, with neighbours merged."""
    devices, at = [list[range]() for _ in axes[0].runs], start
    for axis in axes:
        for runs, units in zip(devices, axis.runs, strict=True):
            for run in (range(at + each.start * axis.size, at + each.stop * axis.size) for each in units):
                runs.append(range(runs.pop().start, run.stop) if runs and runs[-1].stop == run.start else run)
        at += axis.units * axis.size
    return range(start, at), devices
