"""One PTX instruction inside a Pallas kernel."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm

utils: Any = mgpu.utils  # the types that are checked are an older JAX's
_SCALAR = plgpu.Layout.WG_SPLAT(())
# Later versions of JAX refuse to write to an input, and take every access for a write unless they are told.
_NO_WRITE: dict[str, Any] = {"write": False} if hasattr(plgpu.RefType(), "write") else {}


@dataclass(frozen=True)
class Instruction:
    """`ptx` numbers the results, then the operands. `meaning` is the same in NumPy, on one element for each thread."""

    ptx: str
    results: tuple[type, ...]
    meaning: Callable[..., Any] | None = None
    collective: bool = False  # every thread of the warp must reach it

    def apply(self, *operands: Any) -> tuple[jax.Array, ...]:
        buffer = plgpu.RefType(**_NO_WRITE) if self.results else plgpu.RefType()
        types = [buffer if isinstance(x, jax.Ref) else _SCALAR for x in operands]
        results = tuple(plgpu.ShapeDtypeStruct((), np.dtype(dtype), _SCALAR) for dtype in self.results)
        return plgpu.inline_mgpu(arg_types=types, return_type=results)(self)(*operands)

    def __call__(self, _: object, *operands: Any) -> tuple[Any, ...]:
        """Mosaic calls this as it lowers the kernel."""
        return self._emit(self.ptx, [x.registers.item() for x in operands], self.collective)

    def _emit(self, ptx: str, operands: list[Any], ordered: bool) -> tuple[Any, ...]:
        types = [utils.dtype_to_ir_type(np.dtype(dtype)) for dtype in self.results]
        values = utils.inline_ptx(
            ptx, *operands, result_types=types, has_side_effects=ordered, convergent=self.collective
        )
        return tuple(
            mgpu.FragmentedArray.splat(value, (), is_signed=utils.is_signed(dtype))
            for value, dtype in zip(values or (), self.results, strict=True)
        )


@dataclass(frozen=True)
class Access(Instruction):
    """A load, or a store if it has no results, of the `size` bytes that start `size * index + offset` into a buffer.

    The operands are the buffer, the index, and what is stored. A `meaning` says how a warp shares out what it loads.
    """

    size: int = 4
    offset: int = 0

    def __call__(self, _: object, *operands: Any) -> tuple[Any, ...]:
        buffer, index, *values = operands
        i64, shared = ir.IntegerType.get_signless(64), utils.is_smem_ref(buffer)
        pointer = utils.memref_ptr(buffer)
        start = llvm.ptrtoint(i64, pointer if shared else llvm.addrspacecast(llvm.PointerType.get(1), pointer))
        address = arith.addi(start, arith.muli(arith.extui(i64, index.registers.item()), utils.c(self.size, i64)))
        ptx = self.ptx.replace("SPACE", "shared" if shared else "global")
        return self._emit(ptx, [address, *(x.registers.item() for x in values)], ordered=True)


def register_lists(*counts: int) -> str:
    """Spells consecutive operands as PTX's vectors, each of so many registers."""
    numbers = itertools.count()
    lists = (", ".join(f"${number}" for number in itertools.islice(numbers, count)) for count in counts)
    return ", ".join(f"{{{names}}}" for names in lists)


def word(bits: int) -> np.int32:
    """A constant with its top bit set does not fit an int32 otherwise."""
    return np.uint32(bits).view(np.int32)


def as_float(bits: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(bits, jnp.float32)


def as_word(value: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(value, jnp.int32)
