"""Starts JAX on some of the devices. It can start only once in a process, and the user's own settings stay."""

import logging
import os
from collections.abc import Sequence
from importlib.metadata import entry_points
from typing import Any

import jax
from jax._src import xla_bridge

from jinfer.backends.registry import cuda_advice, has_gpu_kernels
from jinfer.devices.clients import with_own_compiler
from jinfer.devices.cuda import allocate_on_demand
from jinfer.devices.gpus import DRIVERS, GPU
from jinfer.devices.names import HOST
from jinfer.errors import JinferError, RequestError

log = logging.getLogger(__name__)

MAX_VIRTUAL_DEVICES = 64
# JAX 0.11 takes a GPU's number as its id, and then refuses to compile for an id that is not below the count of GPUs.
_NEEDS_NUMBERS_FROM_ZERO = jax.__version_info__[:2] == (0, 11)


def has_started() -> bool:
    return xla_bridge.backends_are_initialized()


def start(gpus: Sequence[GPU], with_accelerators: bool = False) -> None:
    """Starts JAX on the host and these `gpus`. If `with_accelerators` is set, other families start too."""
    virtual = 1 + max((gpu.number for gpu in gpus if gpu.family == "CPU"), default=0)
    if virtual > MAX_VIRTUAL_DEVICES:
        raise RequestError(f"the last virtual device is CPU{MAX_VIRTUAL_DEVICES - 1}")
    if has_started():
        return
    if virtual > 1 and jax.config.values["jax_num_cpu_devices"] < 0 and not _xla_flags_set_cpu_count():
        jax.config.update("jax_num_cpu_devices", virtual)
    families = [family for family in DRIVERS if any(gpu.family == family for gpu in gpus)]
    for family in families:
        _restrict(family, sorted({gpu.number for gpu in gpus if gpu.family == family}))
    if not with_accelerators or _platforms():
        platforms = _platforms() if with_accelerators else [family.lower() for family in families]
        jax.config.update("jax_platforms", ",".join(dict.fromkeys([*platforms, "cpu"])))
    allocate_on_demand()
    try:
        jax.local_devices()
    except RuntimeError as error:
        reason = " ".join(str(error).split())
        advice = "--device CPU runs without an accelerator"
        if "CUDA" in families:
            advice = f"an NVIDIA GPU needs driver 580 or later; {cuda_advice()}"
        raise JinferError(f"JAX cannot start: {reason}; {advice}") from None


def _restrict(family: str, numbers: list[int]) -> None:
    """Restricts JAX to these GPUs of a family."""
    skipped = [number for number in range(numbers[-1]) if number not in numbers]
    if skipped and family == "CUDA" and _NEEDS_NUMBERS_FROM_ZERO and not jax.distributed.is_initialized():
        if len(numbers) == 1:
            jax.config.update("mock_num_gpu_processes", 1)  # This gives it the id 0, and turns off only NCCL.
        else:
            log.warning(
                "JAX 0.11 cannot leave out %s, and takes memory for a context there; to avoid that, "
                "choose the GPUs with CUDA_VISIBLE_DEVICES",
                " or ".join(GPU(family, number).name for number in skipped),
            )
            numbers = list(range(numbers[-1] + 1))
    jax.config.update(_visibility_option(family), ",".join(map(str, numbers)))


def accelerators() -> list[GPU]:
    """Returns the accelerators that JAX has started on."""
    return list(map(_gpu_of, _accelerators(jax.process_index())))


def device_named(name: str, process: int) -> Any:
    """Returns the device that runs programs there. For a GPU unlike the first, it is not among `jax.devices()`."""
    device = listed_device(name, process)
    if process == jax.process_index() and device.platform == "gpu" and _gpu_of(device).family == "CUDA":
        return with_own_compiler(device)
    return device


def listed_device(name: str, process: int) -> Any:
    """Returns the device by which JAX knows it on every host."""
    gpu = GPU("CPU", 0) if name == HOST else GPU.named(name)
    if gpu is None or gpu.family != "CPU":
        for device in _accelerators(process):
            if _gpu_of(device).name == name:
                return device
        raise JinferError(f"{name} cannot be used: its driver lists it, but JAX has not started on it")
    try:
        processors = jax.local_devices(process, "cpu")
    except RuntimeError:
        raise JinferError("JAX has started without the CPU; add cpu to JAX_PLATFORMS") from None
    if gpu.number >= len(processors):
        raise RequestError(
            f"there is no device {name}, since JAX has started with {len(processors)} on the CPU; "
            f"start the process with JAX_NUM_CPU_DEVICES={gpu.number + 1}"
        )
    return processors[gpu.number]


def why_unusable(gpu: GPU) -> str | None:
    """Says why a GPU cannot be used in this process, or returns None if it can."""
    if gpu.family == "CPU" or (has_started() and gpu in accelerators()):
        return None
    reason = why_cannot_start(gpu)
    if reason is None and has_started():
        return "JAX has started without it, and starts once in a process"
    return reason


def why_cannot_start(gpu: GPU) -> str | None:
    """Says what would keep JAX from starting on a GPU, or returns None.

    Once JAX has started, its settings may come from `start`, so only the user's environment counts.
    """
    if gpu.family not in DRIVERS:
        return None
    platform = gpu.family.lower()
    visible = jax.config.values[_visibility_option(gpu.family)]
    if not _has_plugin(gpu.family):
        advice = cuda_advice() if gpu.family == "CUDA" else f"install jinfer[{platform}]"
        return f"JAX's plugin for {gpu.family} is missing; {advice}"
    allowed = os.environ.get("JAX_PLATFORMS", "") if has_started() else ",".join(_platforms())
    if allowed and not {platform, "gpu"} & set(allowed.split(",")):
        return "JAX_PLATFORMS leaves it out"
    if not has_started() and visible != "all" and str(gpu.number) not in visible.split(","):
        return f"{_visibility_option(gpu.family)} leaves it out"
    return None


def lacks_only_plugin(gpu: GPU) -> bool:
    """Tells whether the kernels would run on a GPU, were JAX's plugin installed."""
    platforms = _platforms()
    is_allowed = not platforms or "cuda" in platforms or "gpu" in platforms
    return is_allowed and has_gpu_kernels(gpu.capability) and not _has_plugin(gpu.family)


def _has_plugin(family: str) -> bool:
    return any(family.lower() in plugin.value for plugin in entry_points(group="jax_plugins"))


def _accelerators(process: int) -> list[Any]:
    devices = (device for client in xla_bridge.backends().values() for device in client.devices())
    return [device for device in devices if device.platform != "cpu" and device.process_index == process]


def _gpu_of(device: Any) -> GPU:
    if device.platform != "gpu":
        return GPU(device.platform.upper(), _accelerators(device.process_index).index(device), device.device_kind)
    family = "ROCm" if "rocm" in device.client.platform_version.lower() else "CUDA"
    return GPU(family, device.local_hardware_id, device.device_kind)


def _platforms() -> list[str]:
    return list(filter(None, (jax.config.values["jax_platforms"] or "").split(",")))


def _visibility_option(family: str) -> str:
    return f"jax_{family.lower()}_visible_devices"


def _xla_flags_set_cpu_count() -> bool:
    return "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
