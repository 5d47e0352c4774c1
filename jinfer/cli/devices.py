"""llama-server's flags for devices, as far as a model on one device can obey them."""

import logging
import os
from collections.abc import Collection
from typing import Any

from jinfer.errors import RequestError
from jinfer.options.compatibility import ALL_LAYERS, DeviceOptions
from jinfer.placement.cuda import allocate_on_demand

log = logging.getLogger(__name__)

MEANS_ALL = 99  # layers: the number that start scripts give for all of them
_CPU_NAMES = {"none", "cpu", "cpu0"}


def choose_platform(options: DeviceOptions) -> None:
    """It must run before JAX is imported."""
    if options.n_gpu_layers == 0 or (options.device and _CPU_NAMES.issuperset(map(str.lower, options.device))):
        os.environ["JAX_PLATFORMS"] = "cpu"


def accelerators() -> dict[str, str]:
    """Each one's name, as in llama-server, and what it is."""
    import jax

    allocate_on_demand()
    found = [device for device in jax.local_devices() if device.platform != "cpu"]
    return {f"{_family(device)}{index}": device.device_kind for index, device in enumerate(found)}


def print_devices() -> None:
    print("Available devices:")
    for name, kind in (accelerators() | {"CPU": "this machine's processors"}).items():
        print(f"  {name}: {kind}")


def check_placement(options: DeviceOptions, present: Collection[str]) -> None:
    """Refuses all but what happens anyway: the whole model on the first accelerator, or on the CPU if there is none."""
    known = [name.lower() for name in present]
    named = [name.lower() for name in options.device if name.lower() not in _CPU_NAMES]
    for name in options.device if options.n_gpu_layers else ():
        if name.lower() not in {*known, *_CPU_NAMES}:
            raise RequestError(f"--device: there is no {name}; the devices are {', '.join([*present, 'CPU'])}")
    together = "a drafter lies on the model's device, which is " + next(iter(present), "the CPU")
    if not set(known[:1] or _CPU_NAMES).issuperset(map(str.lower, options.spec_draft_device)):
        raise RequestError(f"--spec-draft-device: {together}")
    if not present:
        if options != DeviceOptions(fit=options.fit):
            log.info("no accelerator is in use, so the whole model runs on the CPU")
        return
    choose = "this version can use only the first accelerator yet; choose it with CUDA_VISIBLE_DEVICES"
    split = "this version cannot split a model over several devices yet"
    offload = "this version cannot keep part of a model on the CPU yet"
    for flag, asked, reason in (
        ("--device", len(options.device) > 1, split),
        ("--device", named and named != known[:1], choose),
        ("--main-gpu", options.main_gpu > 0, choose),
        ("--tensor-split", any(options.tensor_split[1 : len(named or known)]), split),
        ("--split-mode", options.split_mode != "none" and len(named or known) > 1, split),
        ("--n-gpu-layers", _is_partial(options.n_gpu_layers), offload),
        ("--cpu-moe", options.cpu_moe, offload),
        ("--n-cpu-moe", options.n_cpu_moe > 0, offload),
        ("--override-tensor", options.override_tensor, offload),
        ("--spec-draft-ngl", _is_partial(options.spec_draft_ngl), together),
        ("--spec-draft-cpu-moe", options.spec_draft_cpu_moe, together),
        ("--spec-draft-n-cpu-moe", options.spec_draft_n_cpu_moe > 0, together),
        ("--spec-draft-override-tensor", options.spec_draft_override_tensor, together),
    ):
        if asked:
            raise RequestError(f"{flag}: {reason}")


def _is_partial(layers: int) -> bool:
    return layers != ALL_LAYERS and layers < MEANS_ALL


def _family(device: Any) -> str:
    if device.platform != "gpu":
        return device.platform.upper()
    return "ROCm" if "rocm" in device.client.platform_version.lower() else "CUDA"
