"""Which GPUs the options mean."""

import logging
from collections.abc import Iterator, Sequence

from jinfer.devices import runtime
from jinfer.devices.gpus import GPU, find_gpus
from jinfer.devices.names import is_host, look_up
from jinfer.errors import RequestError
from jinfer.options.devices import DeviceOptions, overrides

log = logging.getLogger(__name__)


def choose_gpus(options: DeviceOptions, present: Sequence[GPU] | None = None) -> tuple[list[GPU], list[GPU]]:
    """Those of the model, in order, and those that a drafter or single tensors are sent to.

    They are among the machine's GPUs, unless others are assumed to be `present`.
    """
    names, rules = _names_for_model(options), overrides(options.override_tensor + options.spec_draft_override_tensor)
    others = [name for name in (*options.spec_draft_device, *(name for _, name in rules)) if not is_host(name)]
    gpus = _candidates([*(names or ()), *others], wants_all=names is None) if present is None else present
    if names is None:
        chosen = list(_accelerators(options, gpus) if present is None else present)
    else:
        chosen = [look_up(name, gpus) for name in names]
    if twice := [gpu.name for gpu in chosen if chosen.count(gpu) > 1]:
        raise RequestError(f"--device names {twice[0]} twice")
    if options.split_mode == "tensor" and len(families := sorted({gpu.family for gpu in chosen})) > 1:
        raise RequestError(f"a tensor split cannot join {' and '.join(families)} devices; use -sm layer")
    if options.split_mode == "none" and chosen:
        chosen = [_main(options.main_gpu, chosen)]
    return chosen, [look_up(name, gpus) for name in others]


def _names_for_model(options: DeviceOptions) -> Sequence[str] | None:
    """None stands for all accelerators."""
    if options.n_gpu_layers == 0 or (options.device and all(map(is_host, options.device))):
        return ()
    if any(map(is_host, options.device)):
        raise RequestError("--device: CPU and none stand alone; -ngl, --cpu-moe and -ot keep a part on the CPU")
    if options.split_mode != "none":
        return options.device or None
    if options.main_gpu == -1 or is_host(str(options.main_gpu)):
        return ()
    return options.device or ([options.main_gpu] if isinstance(options.main_gpu, str) else None)


def _candidates(names: Sequence[str], wants_all: bool) -> list[GPU]:
    """What the `names` are looked up among. No driver is asked anything if only processors are named."""
    spelled = [gpu for gpu in map(GPU.named, names) if gpu]
    virtual = list(dict.fromkeys(gpu for gpu in spelled if gpu.family == "CPU"))
    if not wants_all and all(GPU.named(name) in virtual for name in names):
        return virtual
    gpus = find_gpus()
    if any(map(runtime.lacks_only_plugin, gpus)) and not runtime.has_started():
        return gpus + virtual  # JAX would warn that it falls back to the CPU
    if runtime.has_started() or all(map(runtime.obstacle, gpus)):  # only JAX knows of others, such as TPUs
        runtime.start(virtual if wants_all or gpus else spelled, with_accelerators=True)
        gpus += [gpu for gpu in runtime.accelerators() if gpu not in gpus]
    return gpus + virtual


def _accelerators(options: DeviceOptions, gpus: Sequence[GPU]) -> Iterator[GPU]:
    """Leaves out those that cannot be used, but for a GPU that lacks only JAX's plugin, which must end in a refusal.

    -mg and -ts count as they did before JAX started, whichever GPUs it has started on.
    """
    counts = options.split_mode == "none" or bool(options.tensor_split)
    for gpu in (gpu for gpu in gpus if gpu.family != "CPU"):
        reason = None if runtime.lacks_only_plugin(gpu) else runtime.absence(gpu)
        if reason and (runtime.obstacle(gpu) or not counts):
            log.warning("%s is not used: %s", gpu.name, reason)
        else:
            yield gpu


def _main(main: int | str, gpus: Sequence[GPU]) -> GPU:
    if isinstance(main, str):
        return look_up(main, gpus)
    if main >= len(gpus):
        raise RequestError(f"--main-gpu is {main}, but it counts from 0 among {', '.join(c.name for c in gpus)}")
    return gpus[main]
