"""What an engine has in memory: the weights and the pools while it is awake, and only its programs while it sleeps."""

import dataclasses
import logging
import time
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import jax

from jinfer.devices.devices import Device, DeviceGroup
from jinfer.engine.core import EngineCore
from jinfer.engine.faults import cause_of, is_shortage
from jinfer.engine.sequence import Sequence
from jinfer.engine.stats import Counters
from jinfer.errors import ModelError, UnavailableError
from jinfer.executor import memory
from jinfer.executor.encoder import VisionEncoder
from jinfer.executor.encoder_cache import EncoderCache
from jinfer.executor.mesh import DeviceMesh
from jinfer.executor.speculative.costs import StepCostModel
from jinfer.executor.weights import load_weights
from jinfer.models.model import Model
from jinfer.multimodal.cache import ImageCache
from jinfer.options.model import ModelOptions
from jinfer.planner.plan import Plan
from jinfer.weights.stamps import Stamps

log = logging.getLogger(__name__)


class Keeper(Protocol):
    """Keeps the prefix cache beyond the life of the pools. Any error of its own stops the engine."""

    def attach(self, steps: EngineCore) -> None:
        """There are new, empty pools: at the start, and after each wake."""

    def detach(self) -> None:
        """The pools are about to go, so it must let go of the steps. Nothing is running, and nothing has failed."""


@dataclasses.dataclass(frozen=True)
class Origin:
    """How the weights were loaded, and from which files."""

    options: ModelOptions
    stamps: Stamps
    can_reload: bool = True  # several hosts would have to do it in step


class EngineResources:
    """Only the engine's thread may change it. While it sleeps, `steps` is None, and the weights are only shapes."""

    def __init__(
        self,
        model: Model,
        plan: Plan,
        meshes: Mapping[DeviceGroup, DeviceMesh],
        encoder: VisionEncoder | None,
        keeper: Keeper | None,
        counters: Counters,
        on_exit: Callable[[Sequence], None],
        origin: Origin | None,
    ) -> None:
        self._origin = origin
        self.model, self._plan, self.meshes, self._encoder, self._keeper = model, plan, meshes, encoder, keeper
        self._counters, self._on_exit = counters, on_exit
        self.image_cache = ImageCache(plan.projector.processor, plan.request_context) if plan.projector else None
        self._costs: StepCostModel | None = None  # of drafts; they are learnt slowly, so they outlast a sleep
        self._needs: dict[Device, int] = {}
        self.core: EngineCore | None = self._build()
        memory.trim_heap()  # of what compiling has left

    def check_files(self) -> None:
        """Raises a ModelError if weights are in use from a file that has been written to."""
        if self._origin and self.core:
            self._origin.stamps.check_mapped()

    def save(self) -> None:
        """Ends whatever is still running, and hands the cache to the keeper."""
        if self.core:
            self.core.drain()
            self.check_files()
            if self._keeper:
                self._keeper.detach()

    def sleep(self) -> None:
        if self.core:
            self.save()
            memory.discard(array for part in self.core.pools + self.core.states for array in part.arrays)
            self.release()
            self._needs = memory.needs(self._plan)
            log.info("asleep")

    def wake(self, origin: Origin) -> EngineCore:
        """If the memory or the files are not there, it stays asleep and raises UnavailableError."""
        began = time.perf_counter()
        try:
            origin.stamps.check()
            memory.require(self._needs)
            self._load(origin.options)
            origin.stamps.check()
            self.core = self._build()
        except Exception as error:
            if not (is_shortage(error) or isinstance(error, ModelError | UnavailableError | OSError)):
                raise
            cause = f"memory has run out ({cause_of(error)})" if is_shortage(error) else str(error)
        else:
            log.info("awake after %.2f s", time.perf_counter() - began)
            return self.core
        self.release()  # only now, since the error's frames held arrays
        log.warning(reason := f"the model cannot wake: {cause}")
        raise UnavailableError(reason)

    def release(self) -> None:
        self.core, model, gpus = None, self.model, memory.own_gpus(self._plan)
        params, drafters = _shapes((model.params, model.drafters), gpus)
        self.model = dataclasses.replace(model, params=params, drafters=drafters)
        del model
        if self._encoder:
            self._encoder.weights = _shapes(self._encoder.weights, gpus)
        if self.image_cache:
            self.image_cache.clear()
        memory.give_back(self._plan)

    def _load(self, options: ModelOptions) -> None:
        params, drafters = load_weights(self._plan, options, self.meshes)
        self.model = dataclasses.replace(self.model, params=params, drafters=drafters)
        if self._encoder:
            self._encoder.load()

    def _build(self) -> EngineCore:
        """The meshes have every program after the first time."""
        plan, encoder = self._plan, self._encoder
        viewing = EncoderCache(encoder.encode, plan.step_tokens, plan.encoded_rows) if encoder else None
        steps = EngineCore(self.model, plan, self.meshes, viewing, self._counters, self._on_exit, self._costs)
        if self._origin:
            steps.check_files = self._origin.stamps.check_mapped
        steps.wait()  # or a lack of memory might show only in the first step
        memory.hold(plan)
        self._costs = steps.costs
        if self._keeper:
            self._keeper.attach(steps)
        return steps


def _shapes(weights: Any, gpus: list[Any]) -> Any:
    """A GPU's arrays are deleted, whoever may still refer to them."""

    def shape(leaf: Any) -> jax.ShapeDtypeStruct:
        if isinstance(leaf, jax.Array) and not leaf.sharding.device_set.isdisjoint(gpus):
            leaf.delete()
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)

    return jax.tree.map(shape, weights)
