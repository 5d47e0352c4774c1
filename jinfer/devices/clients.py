"""Makes a PJRT client for each further architecture among a process's NVIDIA GPUs.

JAX's own client compiles every program for its first GPU. Mosaic also keeps the architecture of the first kernel that
it compiles, in a global variable of the CUDA plugin, so neither a compile option nor a second client of that plugin is
enough. Each further architecture therefore gets a client from its own copy of the plugin's library. Any program on a
device of that client is compiled for that device, and has a key of its own in JAX's compilation cache.
"""

import functools
import hashlib
import importlib
import logging
import shutil
import tempfile
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import jax
from jax._src import xla_bridge
from jax._src.lib import xla_client

from jinfer.errors import JinferError
from jinfer.options.model import cache_folder

log = logging.getLogger(__name__)

_LIBRARY = "xla_cuda_plugin.so"


def with_own_compiler(gpu: Any) -> Any:
    """Returns the device on which programs are compiled for this GPU, which is a local one of JAX's own client."""
    if gpu.compute_capability == gpu.client.local_devices()[0].compute_capability:
        return gpu
    alike = [each for each in gpu.client.local_devices() if each.compute_capability == gpu.compute_capability]
    client = _client(gpu.compute_capability, tuple(each.local_hardware_id for each in alike))
    return client.local_devices()[alike.index(gpu)]


def has_collectives(device: Any) -> bool:
    """Tells whether a device is of JAX's own client. In a further client, an all-reduce would do nothing."""
    return device.client in xla_bridge.backends().values()


@functools.cache
def _client(capability: str, numbers: tuple[int, ...]) -> Any:
    architecture = "sm_" + capability.replace(".", "")
    gpus = " and ".join(f"CUDA{number}" for number in numbers)
    log.info("starting a client of its own for %s, on %s", architecture, gpus)
    options = dict(xla_client.generate_pjrt_gpu_plugin_options())
    options["visible_devices"] = list(numbers)
    # Only without NCCL does XLA number the devices from 0 and take the process's index as given.
    options["enable_mock_nccl"] = True
    options["num_nodes"] = jax.process_count()
    options["node_id"] = jax.process_index()
    name = f"cuda_{architecture}"
    try:
        if not xla_client.pjrt_plugin_loaded(name):
            _load_plugin(name)
        return xla_client.make_c_api_client(name, options)
    except (OSError, RuntimeError) as error:
        reason = " ".join(str(error).split())
        raise JinferError(
            f"{gpus} cannot be used beside a GPU of another architecture: {reason}; that takes a copy of JAX's CUDA "
            f"plugin in {cache_folder()}, so set JINFER_CACHE to a folder that can hold it, or use one GPU"
        ) from None


def _load_plugin(name: str) -> None:
    """Loads a copy of the CUDA plugin, with the handlers by which a program calls back into Python."""
    modules = [entry.value for entry in entry_points(group="jax_plugins") if "cuda" in entry.value]
    plugin = importlib.import_module(max(modules))
    library = copy_library(Path(plugin.__path__[0]) / _LIBRARY, name)
    api = xla_client.load_pjrt_plugin_dynamically(name, str(library))
    xla_client.initialize_pjrt_plugin(name)
    extension = plugin.cuda_plugin_extension
    for type_name, registration in extension.ffi_types().items():
        extension.register_custom_type(api, type_name, registration)
    for target, handler in extension.ffi_handlers().items():
        extension.register_custom_call_target(api, target, handler, xla_platform_name="CUDA", api_version=1)


def copy_library(original: Path, name: str) -> Path:
    """Returns a copy of a plugin's library in the cache folder, which is made again whenever the original changes.

    A link would not do, since the dynamic loader loads each file only once. The library finds ptxas and libdevice at
    `../../nvidia`, so the copy lies as deep as the original, below a link to that folder.
    """
    packages = original.parents[2]
    root = cache_folder().absolute() / "plugins" / hashlib.sha256(bytes(original)).hexdigest()[:16]
    copy = root / original.parent.relative_to(packages) / f"{name}.so"
    if copy.exists() and _size_and_time(copy) == _size_and_time(original):
        return copy
    copy.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=root) as scratch:  # Another process may be making or using the same files.
        link = Path(scratch) / "nvidia"
        link.symlink_to(packages / "nvidia")
        link.replace(root / "nvidia")
        Path(shutil.copy2(original, scratch)).replace(copy)
    return copy


def _size_and_time(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, int(status.st_mtime)
