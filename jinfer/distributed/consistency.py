"""Checks that all hosts have the same versions, options and files."""

import importlib.metadata
from collections.abc import Mapping

from jinfer.distributed.transport import Transport
from jinfer.errors import RequestError
from jinfer.options.declare import OptionGroup

_PER_HOST_OPTIONS = {
    "model",
    "hf_repo",
    "hf_file",
    "offline",
    "threads",
    "threads_batch",
    "load_mode",
    "mmap",
    "mlock",
    "spec_draft_model",
    "mmproj",
    "step_timeout",
}


def require_same(transport: Transport, values: Mapping[str, str]) -> None:
    """Compares named values across all hosts, and raises on every host for the first that differs."""
    leader, *followers = transport.all_gather(values)
    for host, follower in enumerate(followers, 1):
        for name, value in leader.items():
            if follower.get(name) != value:
                raise RequestError(f"{name} is {value} on host 0, but {follower.get(name)} on host {host}")


def package_versions() -> dict[str, str]:
    return {f"the version of {name}": importlib.metadata.version(name) for name in ("jinfer", "jax", "jaxlib")}


def shared_options(*groups: OptionGroup) -> dict[str, str]:
    """Returns the values of the options that shape the plan or the programs, by their flags."""
    values = {option.name: getattr(group, option.name) for group in groups for option in group.options()}
    return {
        f"--{name.replace('_', '-')}": "unset" if value in (None, ()) else str(value)
        for name, value in values.items()
        if name not in _PER_HOST_OPTIONS
    }
