"""Puts one instruction into the jaxpr of a kernel."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.threads import ptx
from pallas_kernels.threads.opcodes import Opcode

_SCALAR = plgpu.Layout.WG_SPLAT(())
# Later versions of JAX refuse to write to an input, and take every access for a write unless they are told.
_NO_WRITE: dict[str, Any] = {"write": False} if hasattr(plgpu.RefType(), "write") else {}


@dataclass(frozen=True)
class Instruction:
    """An opcode with the types of its results and its constants.

    It stays in the jaxpr as the parameter `mgpu_fn`, where the interpreter or another compiler finds it.
    """

    opcode: Opcode
    results: tuple[type, ...] = ()
    constants: tuple[Any, ...] = ()

    def apply(self, *operands: Any) -> tuple[jax.Array, ...]:
        """Traces the instruction, and returns its results."""
        buffer = plgpu.RefType(**_NO_WRITE) if self.results else plgpu.RefType()
        types = [buffer if isinstance(operand, jax.Ref) else _SCALAR for operand in operands]
        results = tuple(plgpu.ShapeDtypeStruct((), np.dtype(dtype), _SCALAR) for dtype in self.results)
        return plgpu.inline_mgpu(arg_types=types, return_type=results)(self)(*operands)

    def __call__(self, _context: object, *operands: Any) -> Any:
        """Emits the instruction as PTX. Mosaic calls this while it lowers the kernel."""
        return ptx.emit(self.opcode, self.constants, self.results, operands)
