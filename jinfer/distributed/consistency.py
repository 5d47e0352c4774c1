"""What must be the same on every host."""

import importlib.metadata
from collections.abc import Mapping

from jinfer.distributed.transport import Transport
from jinfer.errors import RequestError
from jinfer.options.declare import Group

_OWN = {
    "model",
    "hf_repo",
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


def agree(link: Transport, facts: Mapping[str, str]) -> None:
    """Every host names the first of the facts that differ."""
    first, *others = link.gather(facts)
    for host, theirs in enumerate(others, 1):
        for name, value in first.items():
            if theirs.get(name) != value:
                raise RequestError(f"{name} is {value} on host 0, but {theirs.get(name)} on host {host}")


def versions() -> dict[str, str]:
    return {f"the version of {name}": importlib.metadata.version(name) for name in ("jinfer", "jax", "jaxlib")}


def settings(*groups: Group) -> dict[str, str]:
    """The options that shape the plan or the programs."""
    values = {option.name: getattr(group, option.name) for group in groups for option in group.options()}
    return {
        f"--{name.replace('_', '-')}": "unset" if value in (None, ()) else str(value)
        for name, value in values.items()
        if name not in _OWN
    }
