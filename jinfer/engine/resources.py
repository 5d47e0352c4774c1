"""What an engine holds in memory: weights and KV cache while it is awake, and only its programs while it sleeps."""

import dataclasses
import logging
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax

from jinfer.devices.devices import Device, DeviceGroup, jax_device
from jinfer.engine.conversations import ConversationStore
from jinfer.engine.core import EngineCore
from jinfer.engine.faults import cause_of, is_out_of_memory
from jinfer.engine.sequence import Sequence
from jinfer.engine.stats import Counters
from jinfer.errors import ModelError, UnavailableError
from jinfer.executor import memory
from jinfer.executor.encoder import VisionEncoder
from jinfer.executor.executor import Executor
from jinfer.executor.mesh import DeviceMesh
from jinfer.executor.speculative.costs import StepCostModel, estimate_draft_costs
from jinfer.executor.weights import load_weights
from jinfer.models.model import Model
from jinfer.multimodal.cache import ImageCache
from jinfer.options.model import ModelOptions
from jinfer.planner.plan import Plan
from jinfer.weights.file_watcher import FileWatcher

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Origin:
    """How the weights were loaded, and from which files."""

    options: ModelOptions
    file_watcher: FileWatcher
    can_reload: bool = True  # several hosts cannot, since they would have to do it in step


class EngineResources:
    """Builds and frees the engine's core. Only the engine's thread may change it.

    While the engine sleeps, `core` is None, and the weights are only shapes.
    """

    def __init__(
        self,
        model: Model,
        plan: Plan,
        meshes: Mapping[DeviceGroup, DeviceMesh],
        encoder: VisionEncoder | None,
        conversations: ConversationStore,
        counters: Counters,
        on_exit: Callable[[Sequence], None],
        origin: Origin | None,
    ) -> None:
        self.model = model
        self.meshes = meshes
        self.image_cache = ImageCache(plan.projector.processor, plan.request_context) if plan.projector else None
        self._plan = plan
        self._encoder = encoder
        self._conversations = conversations
        self._counters = counters
        self._on_exit = on_exit
        self._origin = origin
        # The costs of drafts are learnt slowly, so they outlast a sleep.
        self._costs = StepCostModel([estimate_draft_costs(file, model) for file in plan.drafters])
        self._bytes_to_wake: dict[Device, int] = {}
        self.core: EngineCore | None = self._build_core()
        memory.trim_heap()  # of what compiling has left

    def save(self) -> None:
        """Ends whatever is still running, and lets the conversation store save the prefix cache."""
        if self.core:
            self.core.drain()
            self.core.check_files()
            self._conversations.detach()

    def sleep(self) -> None:
        if self.core:
            self.save()
            memory.discard(self.core.executor.cache_arrays())
            self.release()
            self._bytes_to_wake = memory.bytes_to_wake(self._plan)
            log.info("asleep")

    def wake(self, origin: Origin) -> EngineCore:
        """Loads the weights and builds the core again. Without the memory or the files, it raises UnavailableError."""
        began = time.perf_counter()
        try:
            origin.file_watcher.check()
            memory.require_free(self._bytes_to_wake)
            self._load_weights(origin.options)
            origin.file_watcher.check()
            self.core = self._build_core()
        except Exception as error:
            if is_out_of_memory(error):
                reason = f"the model cannot wake: memory has run out ({cause_of(error)})"
            elif isinstance(error, ModelError | UnavailableError | OSError):
                reason = f"the model cannot wake: {error}"
            else:
                raise
        else:
            log.info("awake after %.2f s", time.perf_counter() - began)
            return self.core
        self.release()  # only now, since the error's frames held arrays
        log.warning(reason)
        raise UnavailableError(reason)

    def release(self) -> None:
        """Frees the core and the weights."""
        if self.core:
            self.core.masks.close()
        self.core = None
        gpus = [jax_device(gpu) for gpu in memory.local_gpus(self._plan)]
        params, drafters = _to_shapes((self.model.params, self.model.drafters), gpus)
        self.model = dataclasses.replace(self.model, params=params, drafters=drafters)
        if self._encoder:
            self._encoder.weights = _to_shapes(self._encoder.weights, gpus)
        if self.image_cache:
            self.image_cache.clear()
        memory.release(self._plan)

    def _load_weights(self, options: ModelOptions) -> None:
        params, drafters = load_weights(self._plan, options, self.meshes)
        self.model = dataclasses.replace(self.model, params=params, drafters=drafters)
        if self._encoder:
            self._encoder.load()

    def _build_core(self) -> EngineCore:
        """Allocates the KV cache. Only the first call compiles, since the meshes keep their programs."""
        executor = Executor(self.model, self._plan, self.meshes, self._costs, self._encoder)
        core = EngineCore(executor, self._plan, self._counters, self._on_exit)
        if self._origin:
            core.check_files = self._origin.file_watcher.check_mapped
        executor.wait()  # or a lack of memory might show only in the first step
        memory.reserve(self._plan)
        self._conversations.attach(core)
        return core


def _to_shapes(weights: Any, gpus: list[Any]) -> Any:
    """Replaces weights with their shapes. The arrays on these GPUs are deleted, whoever may still refer to them."""

    def to_shape(leaf: Any) -> jax.ShapeDtypeStruct:
        if isinstance(leaf, jax.Array) and not leaf.sharding.device_set.isdisjoint(gpus):
            leaf.delete()
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)

    return jax.tree.map(to_shape, weights)
