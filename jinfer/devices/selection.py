"""Selects the GPUs that the device options refer to."""

import logging
from collections.abc import Iterator, Sequence

from jinfer.devices import runtime
from jinfer.devices.gpus import GPU, find_gpus
from jinfer.devices.names import is_host, look_up
from jinfer.errors import RequestError
from jinfer.options.devices import DeviceOptions, overrides

log = logging.getLogger(__name__)


def choose_gpus(options: DeviceOptions, present: Sequence[GPU] | None = None) -> tuple[list[GPU], list[GPU]]:
    """Returns the model's GPUs in order, and those that a drafter or single tensors are sent to.

    They are chosen among the machine's GPUs, unless others are assumed to be `present`.
    """
    names = _names_for_model(options)
    rules = overrides(options.override_tensor + options.spec_draft_override_tensor)
    other_names = [*options.spec_draft_device, *(name for _, name in rules)]
    other_names = [name for name in other_names if not is_host(name)]
    gpus = present
    if gpus is None:
        gpus = _candidates([*(names or ()), *other_names], wants_all=names is None)

    if names is not None:
        chosen = [look_up(name, gpus) for name in names]
    elif present is None:
        chosen = list(_usable_accelerators(options, gpus))
    else:
        chosen = list(present)
    for gpu in chosen:
        if chosen.count(gpu) > 1:
            raise RequestError(f"--device names {gpu.name} twice")
    families = sorted({gpu.family for gpu in chosen})
    if options.split_mode == "tensor" and len(families) > 1:
        raise RequestError(f"tensor parallelism cannot join {' and '.join(families)} devices; use -sm layer")
    if options.split_mode == "none" and chosen:
        chosen = [_main_gpu(options.main_gpu, chosen)]
    return chosen, [look_up(name, gpus) for name in other_names]


def _names_for_model(options: DeviceOptions) -> Sequence[str] | None:
    """Returns the names of the model's GPUs, or None for all accelerators."""
    if options.n_gpu_layers == 0 or (options.device and all(map(is_host, options.device))):
        return ()
    if any(map(is_host, options.device)):
        raise RequestError("--device: CPU and none stand alone; -ngl, --cpu-moe and -ot keep a part on the CPU")
    if options.split_mode != "none":
        return options.device or None
    if options.main_gpu == -1 or is_host(str(options.main_gpu)):
        return ()
    if options.device:
        return options.device
    return [options.main_gpu] if isinstance(options.main_gpu, str) else None


def _candidates(names: Sequence[str], wants_all: bool) -> list[GPU]:
    """Returns the GPUs among which `names` are looked up. No driver is called if only virtual devices are named."""
    named = [gpu for gpu in map(GPU.named, names) if gpu]
    virtual = list(dict.fromkeys(gpu for gpu in named if gpu.family == "CPU"))
    if not wants_all and all(GPU.named(name) in virtual for name in names):
        return virtual
    gpus = find_gpus()
    if any(map(runtime.lacks_only_plugin, gpus)) and not runtime.has_started():
        return gpus + virtual  # Starting JAX would make it warn that it falls back to the CPU.
    if runtime.has_started() or all(map(runtime.why_cannot_start, gpus)):
        # Only JAX knows of other accelerators, such as TPUs.
        runtime.start(virtual if wants_all or gpus else named, with_accelerators=True)
        gpus += [gpu for gpu in runtime.accelerators() if gpu not in gpus]
    return gpus + virtual


def _usable_accelerators(options: DeviceOptions, gpus: Sequence[GPU]) -> Iterator[GPU]:
    """Skips the accelerators that cannot be used, with a warning.

    A GPU that lacks only JAX's plugin is kept, so that the start is refused. So is one that JAX has started without, if
    -mg or -ts count the GPUs by position: their numbers must not depend on which GPUs JAX has started on.
    """
    counts_by_position = options.split_mode == "none" or bool(options.tensor_split)
    for gpu in gpus:
        if gpu.family == "CPU":
            continue
        reason = None if runtime.lacks_only_plugin(gpu) else runtime.why_unusable(gpu)
        if reason and (runtime.why_cannot_start(gpu) or not counts_by_position):
            log.warning("%s is not used: %s", gpu.name, reason)
        else:
            yield gpu


def _main_gpu(main: int | str, gpus: Sequence[GPU]) -> GPU:
    if isinstance(main, str):
        return look_up(main, gpus)
    if main >= len(gpus):
        raise RequestError(f"--main-gpu is {main}, but it counts from 0 among {', '.join(g.name for g in gpus)}")
    return gpus[main]
