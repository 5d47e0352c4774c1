"""The options for running a model on several hosts."""

from dataclasses import dataclass
from typing import Any

from jinfer.errors import RequestError
from jinfer.options.declare import TEXT, Kind, OptionGroup, integer, option, require

MAX_HOSTS = 64


def split_address(text: str) -> tuple[str, int]:
    name, _, port = text.rpartition(":")
    require(bool(name), name)
    return name.strip("[]"), integer(1, 65535).check(int(port))


def _check_address(value: Any) -> Any:
    split_address(str(value))
    return value


_ADDRESS = Kind("ADDRESS:PORT", _check_address)


@dataclass(frozen=True)
class HostOptions(OptionGroup):
    """Several hosts"""

    coordinator: str | None = option(None, _ADDRESS, "where host 0 waits for the others")
    host_count: int = option(1, integer(1, MAX_HOSTS), "how many hosts run the model together")
    host_index: int = option(0, integer(0, MAX_HOSTS - 1), "which of them this is; 0 serves, and the others follow")
    host_secret_file: str | None = option(None, TEXT, "a file with the hosts' shared secret, in place of the API keys")

    def __post_init__(self) -> None:
        if self.host_index >= self.host_count:
            raise RequestError(f"--host-index {self.host_index} must be below --host-count, which is {self.host_count}")
        if (self.host_count > 1) != bool(self.coordinator):
            raise RequestError("--coordinator and a --host-count above 1 go together")
