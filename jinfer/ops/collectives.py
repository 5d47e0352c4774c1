"""What the devices of a tensor split exchange. XLA does the work."""

AXIS = "devices"
