"""Names for the Pallas kernels, as finely as their code differs. Each is checked, and used or not, on its own."""

from typing import NamedTuple

from jinfer.weights.formats import Format


class Kernel(NamedTuple):
    operation: str
    details: tuple[str, ...] = ()
    tensor_cores: bool = False  # the form for a prefill and for batches, which needs the other form too

    def __str__(self) -> str:
        return " ".join(["tensor-core"] * self.tensor_cores + [self.operation, *self.details])

    @classmethod
    def named(cls, name: str) -> "Kernel":
        operation, *details = name.removeprefix("tensor-core ").split()
        return cls(operation, tuple(details), name.startswith("tensor-core "))

    @property
    def for_prefill(self) -> "Kernel":
        return self._replace(tensor_cores=True)


EXPERTS, STREAMS = Kernel("experts"), Kernel("streams")


def matmul(format: Format) -> Kernel:
    """With the look-up of rows."""
    return Kernel("matmul", (format.name,))


def attention(head_size: int, group: int, types: tuple[str, str], chosen_tokens: int = 0) -> Kernel:
    """Sparse attention reads `chosen_tokens` neighbours for each choice of its indexer."""
    sparse = ("sparse", str(chosen_tokens)) if chosen_tokens else ()
    return Kernel("attention", (str(head_size), str(group), *types, *sparse))


def indexer(size: int, group: int, key_type: str) -> Kernel:
    """For a pool whose keys have this type."""
    return Kernel("indexer", (str(size), str(group), "f32" if key_type == "f32" else "f16"))


def delta(head_size: int, taps: int) -> Kernel:
    return Kernel("delta-net", (str(head_size), str(taps)))


def exists(kernel: Kernel) -> bool:
    from pallas_kernels import attention, delta_net, formats

    operation, details, tensor_cores = kernel
    if operation == "matmul":  # the tensor cores would round F32 weights
        return details[0] in formats.FORMATS and not (tensor_cores and details[0] == "F32")
    if operation == "attention":
        return int(details[0]) in attention.HEAD_SIZES
    if operation == "indexer":
        return not tensor_cores and int(details[0]) % 32 == 0
    return not tensor_cores and (kernel in (EXPERTS, STREAMS) or int(details[0]) in delta_net.HEAD_SIZES)
