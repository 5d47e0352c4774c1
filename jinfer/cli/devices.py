"""`--list-devices`, which every command that runs a model has."""

from dataclasses import dataclass

from jinfer.options.declare import SWITCH, OptionGroup, option
from jinfer.options.devices import DeviceOptions


@dataclass(frozen=True)
class Listing(OptionGroup):
    """Finding devices"""

    list_devices: bool = option(False, SWITCH, "print each device's name, model, PCI address and memory, and end")

    def print_if_asked(self) -> bool:
        """Prints the devices if the flag is set, and tells whether it is."""
        if self.list_devices:
            from jinfer.devices.listing import describe_devices

            print("Available devices:", *describe_devices(), sep="\n  ")
        return self.list_devices


GROUPS = DeviceOptions, Listing
