"""What the converter writes. Looking up a cached conversion needs these, and none of the converter's imports."""

TYPES = ("f32", "f16", "bf16", "q8_0", "q4_0")
DEFAULT_TYPE = "q8_0"
# Raise this whenever the same checkpoint would give a different file: cached conversions are then made again.
CONVERTER_VERSION = 1
