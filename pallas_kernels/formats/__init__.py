"""The tensor types that have kernels, by their GGUF names."""

from pallas_kernels.formats.codebook import CODEBOOK
from pallas_kernels.formats.linear import LINEAR

FORMATS = LINEAR | CODEBOOK
