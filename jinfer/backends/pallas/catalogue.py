"""Names for the Pallas kernels, as finely as their code differs. Each is checked, and used or not, on its own."""

from typing import NamedTuple

from jinfer.ops.op_spec import EXPERTS, STREAMS, OpSpec, attention
from jinfer.ops.patches import padded_size

_TENSOR_CORE = "tensor-core "


class Kernel(NamedTuple):
    """An op's plain kernel, or the faster one that uses `tensor_cores`, beside it or in its place."""

    op: OpSpec
    tensor_cores: bool = False

    def __str__(self) -> str:
        return f"{_TENSOR_CORE}{self.op}" if self.tensor_cores else str(self.op)

    @classmethod
    def named(cls, name: str) -> "Kernel":
        operation, *details = name.removeprefix(_TENSOR_CORE).split()
        return cls(OpSpec(operation, tuple(details)), name.startswith(_TENSOR_CORE))


def kernels_for(op: OpSpec) -> list[Kernel]:
    """Lists the kernels that exist for an op. It needs the first, and any other only makes it faster."""
    if op.operation == "vision-attention":
        padded = attention(padded_size(int(op.details[0])), 1, ("f16", "f16"))
        candidates = [Kernel(padded, tensor_cores=True)]
    else:
        candidates = [Kernel(op), Kernel(op, tensor_cores=True)]
    return list(filter(exists, candidates))


def exists(kernel: Kernel) -> bool:
    from pallas_kernels import attention, delta_net, formats

    operation, details = kernel.op
    if operation == "matmul":  # the tensor cores would round F32 weights
        return details[0] in formats.FORMATS and not (kernel.tensor_cores and details[0] == "F32")
    if operation == "attention":  # and an F32 KV cache
        return int(details[0]) in attention.HEAD_SIZES and not (kernel.tensor_cores and "f32" in details)
    if kernel.tensor_cores:
        return False
    if operation == "indexer":
        return int(details[0]) % 32 == 0
    if operation == "delta-net":
        return int(details[0]) in delta_net.HEAD_SIZES
    return kernel.op in (EXPERTS, STREAMS)


def is_quantized(format: str) -> bool:
    from pallas_kernels.formats import FORMATS

    return FORMATS[format].quantized
