"""Describes a model by its layers, from the header alone. The planner, the loader and the back ends all read this."""

import abc
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from jinfer.models.config import Config
from jinfer.models.decoder import EMBEDDING, Layer, ModelCache, Params
from jinfer.models.layers.base import CacheSize, KVTypes, MixerSpec, SublayerSpec
from jinfer.models.layers.lm_head import LMHead, LMHeadSpec
from jinfer.models.layers.rope import RopeSpec
from jinfer.models.loader import WeightLoader
from jinfer.models.sharding import by_vocabulary
from jinfer.models.tensors import TensorScope, TensorSpec, matrices_in, tensors_in
from jinfer.ops.kv_cache import KVCache
from jinfer.ops.matrix import Linear
from jinfer.ops.op_spec import OpSpec, matmul
from jinfer.options.model import ModelOptions
from jinfer.weights.header import Header


class LayerSpec(NamedTuple):
    """Describes one layer."""

    mixer: MixerSpec
    feed_forward: SublayerSpec


@dataclass(frozen=True, eq=False)
class NetworkSpec(abc.ABC):
    """Describes a stack of layers in a file: a whole model, or a draft head."""

    header: Header = field(repr=False)
    config: Config
    layers: tuple[LayerSpec, ...]

    @abc.abstractmethod
    def tensors(self) -> Any:
        """Gives the pytree of weights, with a `TensorSpec` in place of each array. It refuses a file that differs."""

    @abc.abstractmethod
    def prepare(self, loader: WeightLoader, options: ModelOptions) -> Any:
        """Gives `tensors()` with what is computed on the host filled in, which a `WeightLoader` can then place."""

    def cache_shapes(self, size: CacheSize) -> ModelCache:
        """Gives one device's cache, with shapes in place of its arrays."""
        by_mixer = {mixer: mixer.cache_shapes(size) for mixer in {layer.mixer for layer in self.layers}}
        cache = ModelCache({}, {})
        for index, layer in enumerate(self.layers):
            shapes = by_mixer[layer.mixer]
            if isinstance(shapes, KVCache):
                cache.kv[index] = shapes
            else:
                cache.states[index] = shapes
        return cache

    def ops(self, kv_types: KVTypes, devices: int = 1) -> list[OpSpec]:
        """Lists the ops that one of so many tensor-parallel devices runs."""
        ops = _matmuls(self.tensors())
        for layer in self.layers:
            ops += layer.mixer.ops(kv_types, devices) + layer.feed_forward.ops(kv_types, devices)
        return list(dict.fromkeys(ops))

    @property
    def scope(self) -> TensorScope:
        """All the tensors of the file."""
        return TensorScope(self.header, self.config)


@dataclass(frozen=True, eq=False)
class ModelSpec(NetworkSpec):
    """Describes a language model. Each file in `arch` makes one from a header."""

    head: LMHeadSpec = field(default_factory=LMHeadSpec)
    mtp_layer: LayerSpec | None = None  # that of the MTP block, if the header declares one
    ignored: tuple[str, ...] = ()  # tensors whose names start with one of these may be left unused

    @property
    def has_mtp_block(self) -> bool:
        """Whether the file has an MTP block. It may declare one and lack it."""
        return self.mtp_layer is not None and f"blk.{self.config.layers}.nextn.eh_proj.weight" in self.header.tensors

    @property
    def is_mtp_sidecar(self) -> bool:
        """Whether the file has an MTP block without the model's layers."""
        return self.has_mtp_block and not any(name.startswith("blk.0.") for name in self.header.tensors)

    def tensors(self) -> Params:
        """Gives the pytree of weights, in which each of the `ropes` is only the tensor that it needs, if any."""
        return self._tensors

    def prepare(self, loader: WeightLoader, options: ModelOptions) -> Params:
        return self.tensors().replace(ropes=tuple(rope.load(self.scope, loader, options) for rope in self._ropes))

    def embedding_tensor(self) -> Any:
        vocabulary = self.config.vocab_size
        return self.scope.matrix("token_embd.weight", vocabulary, self.config.width, sharding=by_vocabulary(vocabulary))

    def head_tensors(self) -> LMHead:
        """Gives the LM head, whose matrix is the embedding if the file has no other."""
        vocabulary = self.config.vocab_size
        if "output.weight" in self.scope:
            output = self.scope.linear("output", vocabulary, self.config.width, by_vocabulary(vocabulary))
        else:
            output = Linear(self.embedding_tensor())
        return self.head.tensors(self.scope, output)

    @cached_property
    def tensors_by_sublayer(self) -> dict[int, list[TensorSpec]]:
        """The tensors that each sublayer needs. A tied embedding is listed with the head too."""
        params = self.tensors()
        sublayers: list[Any] = [(params.embedding, params.ropes)]
        for layer in params.layers:
            sublayers += [layer.mixer, layer.feed_forward]
        sublayers.append(params.head)
        return {sublayer: tensors_in(tree) for sublayer, tree in enumerate(sublayers, EMBEDDING)}

    def sublayer_ops(self, sublayers: Collection[int], kv_types: KVTypes, devices: int) -> list[OpSpec]:
        """Lists the ops of a device that holds only these sublayers."""
        ops = _matmuls([self.tensors_by_sublayer[sublayer] for sublayer in sublayers])
        for sublayer in sublayers:
            if sublayer == 2 * len(self.layers):
                ops += self.head.ops()
            elif sublayer != EMBEDDING:
                ops += self.layers[sublayer // 2][sublayer % 2].ops(kv_types, devices)
        return list(dict.fromkeys(ops))

    @cached_property
    def _ropes(self) -> list[RopeSpec]:
        """The distinct RoPEs of the layers. A batch's angles are computed once for each."""
        ropes = dict.fromkeys(layer.mixer.rope_spec() for layer in self.layers)
        return [rope for rope in ropes if rope]

    @cached_property
    def _tensors(self) -> Params:
        embedding = self.embedding_tensor()
        layers = []
        for index, layer in enumerate(self.layers):
            scope = self.scope.within(f"blk.{index}.")
            rope = layer.mixer.rope_spec()
            rope_index = self._ropes.index(rope) if rope else None
            layers.append(Layer(layer.mixer.tensors(scope), layer.feed_forward.tensors(scope), rope_index))
        params = Params(
            embedding=embedding,
            ropes=tuple(rope.tensors(self.scope) for rope in self._ropes),
            layers=tuple(layers),
            head=self.head_tensors(),
            streams=self.config.residual_width // self.config.width,
        )
        mtp_blocks = [f"blk.{len(layers) + index}." for index in range(self.config.draft_blocks)]
        self.scope.refuse_unused(params, ignored=(*self.ignored, *mtp_blocks))
        return params


def _matmuls(tree: Any) -> list[OpSpec]:
    return sorted({matmul(matrix.format) for matrix in matrices_in(tensors_in(tree))})
