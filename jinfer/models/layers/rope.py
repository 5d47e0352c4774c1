"""RoPE's frequencies, with linear, Llama 3 and YaRN scaling."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jinfer.models.config import Config, read_size
from jinfer.models.loader import WeightLoader
from jinfer.models.tensors import TensorScope
from jinfer.ops.rope import Rope
from jinfer.options.model import ModelOptions
from jinfer.weights.header import Header


class _Scaling(NamedTuple):
    kind: str
    factor: float
    original_context: float  # the length that it scales from


@dataclass(frozen=True)
class RopeSpec:
    """Describes RoPE before scaling, which depends on the options as well as the header."""

    dimensions: int  # of a head that are rotated
    base: float
    interleaved: bool  # a pair is (2i, 2i + 1), rather than (i, i + pairs)
    sections: tuple[int, ...]  # for M-RoPE: how many pairs follow the time, the row and the column

    def tensors(self, scope: TensorScope) -> Any:
        """Gives the divisors of the frequencies, as which a file stores Llama 3's scaling, or None."""
        return scope.floats("rope_freqs.weight", self.dimensions // 2) if "rope_freqs.weight" in scope else None

    def load(self, scope: TensorScope, loader: WeightLoader, options: ModelOptions) -> Rope:
        """Computes RoPE's tables, and leaves them on the host."""
        header = scope.header
        pair = np.arange(self.dimensions // 2)
        frequencies = self.base ** (-2.0 * pair / self.dimensions)
        divisors = self.tensors(scope)
        if divisors:
            frequencies /= loader.read(divisors)

        scaling = _read_scaling(header, options)
        magnitude = _read_number(header, "scaling.attn_factor", 1.0)
        if scaling.kind == "yarn":
            ramp = self._yarn_ramp(header, scaling.original_context)
            frequencies *= 1 - ramp + ramp / scaling.factor
            magnitude *= 1 + 0.1 * math.log(max(scaling.factor, 1))
        elif scaling.kind == "linear":
            frequencies /= scaling.factor
        elif scaling.kind != "none":
            raise header.error(f"RoPE scaling {scaling.kind!r} is not supported, only none, linear and yarn")

        # In M-RoPE, pairs take turns among time, row and column, for as long as each one's section lasts.
        axes = np.where(pair // 3 < np.array(self.sections)[pair % 3], pair % 3, 0)
        tables: tuple[Any, Any] = frequencies.astype(np.float32), axes.astype(np.int32)
        return Rope(*tables, magnitude, self.interleaved)

    def _yarn_ramp(self, header: Header, original_context: float) -> np.ndarray:
        """Gives each pair's share of the interpolation: 0 if it turns fast, and 1 if it turns slowly."""

        def pair_that_turns(times: float) -> float:
            return self.dimensions * math.log(original_context / (2 * math.pi * times)) / (2 * math.log(self.base))

        beta_fast = _read_number(header, "scaling.yarn_beta_fast", 32.0)
        beta_slow = _read_number(header, "scaling.yarn_beta_slow", 1.0)
        low = max(0, math.floor(pair_that_turns(beta_fast)))
        high = min(self.dimensions - 1, math.ceil(pair_that_turns(beta_slow)))
        return np.clip((np.arange(self.dimensions // 2) - low) / max(0.001, high - low), 0, 1)


def read_rope(header: Header, config: Config, interleaved: bool = False) -> RopeSpec:
    """Reads the RoPE that a header's usual keys describe."""
    dimensions = int(_read_number(header, "dimension_count", config.head_size))
    base = _read_number(header, "freq_base", 10000.0)
    if dimensions % 2 or not 0 < dimensions <= config.head_size or base <= 1:
        raise header.error(f"RoPE cannot turn {dimensions} of {config.head_size} dimensions with the base {base:g}")
    sections = header.get(f"{config.architecture}.rope.dimension_sections", np.ndarray, np.zeros(3, int))
    if len(sections) < 3:
        raise header.error(f"{config.architecture}.rope.dimension_sections has fewer than three numbers")
    return RopeSpec(dimensions, base, interleaved, tuple(sections[:3].tolist()))


def longest_context(header: Header, options: ModelOptions) -> int:
    """Gives the most tokens that a conversation can have: the trained length, or what RoPE scaling stretches it to."""
    scaling = _read_scaling(header, options)
    trained = read_size(header, "context_length")
    if scaling.kind == "none" or scaling.factor <= 1:
        return trained
    return max(trained, int(scaling.original_context * scaling.factor))


def _read_scaling(header: Header, options: ModelOptions) -> _Scaling:
    architecture = header.get("general.architecture", str)
    kind = options.rope_scaling or header.get(f"{architecture}.rope.scaling.type", str, "linear")
    if kind == "none" and options.rope_scale and not options.rope_scaling:
        kind = "linear"
    factor = options.rope_scale or _read_number(header, "scaling.factor", _read_number(header, "scale_linear", 1.0))
    # A length that the user has raised is not the one that the model was trained on.
    trained = header.overridden.get(f"{architecture}.context_length", read_size(header, "context_length"))
    original_context = options.yarn_orig_ctx or _read_number(header, "scaling.original_context_length", trained)
    return _Scaling(kind, factor, original_context)


def _read_number(header: Header, key: str, default: float) -> float:
    """Reads one of RoPE's keys. As in llama.cpp, 0 stands for the default."""
    key = f"{header.get('general.architecture', str)}.rope.{key}"
    value = header.get(key, float, default) or default
    if not 0 < value < math.inf:
        raise header.error(f"{key} is {value}")
    return value
