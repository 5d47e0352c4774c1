"""The converter's output types and version. Finding a cached conversion needs these, without its slow imports."""

TYPES = ("f32", "f16", "bf16", "q8_0", "q4_0")
DEFAULT_TYPE = "q8_0"
# Raise this whenever the same checkpoint would give a different file. Cached conversions of earlier versions stay in
# use, since saved conversations belong to a file's exact bytes.
CONVERTER_VERSION = 2


def projector_type(type: str) -> str:
    """Returns the projector's type for a model of this type. A projector is small, so four bits would save little."""
    return "q8_0" if type == "q4_0" else type
