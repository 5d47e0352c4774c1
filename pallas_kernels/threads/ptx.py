"""Spells instructions as PTX, and emits them while Mosaic lowers a kernel for an NVIDIA GPU."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm

from pallas_kernels.threads.opcodes import COLLECTIVES, MEMORY_ACCESSES, Opcode

utils: Any = mgpu.utils  # mypy sees the types of an older JAX

# The results are numbered first, and then the operands. A %s stands for one of the instruction's constants.
_TEMPLATES = {
    Opcode.THREAD_INDEX: "mov.u32 $0, %%tid.x;",
    Opcode.BLOCK_INDEX: "mov.u32 $0, %%ctaid.x;",
    Opcode.BARRIER: "bar.sync 0;",
    Opcode.FMA: "fma.rn.f32 $0, $1, $2, $3;",
    Opcode.EXP2: "ex2.approx.ftz.f32 $0, $1;",
    Opcode.RECIPROCAL: "rcp.approx.ftz.f32 $0, $1;",
    Opcode.MAXIMUM: "max.f32 $0, $1, $2;",
    Opcode.POPCOUNT: "popc.b32 $0, $1;",
    Opcode.ROUND_TO_INT: "cvt.rni.s32.f32 $0, $1;",
    Opcode.DOT_BYTES: "dp4a.u32.s32 $0, $1, $2, $3;",
    Opcode.PERMUTE_BYTES: "prmt.b32 $0, $1, $2, $3;",
    Opcode.TO_F16: "{ .reg .b16 h; cvt.rn.f16.f32 h, $1; cvt.u32.u16 $0, h; }",
    Opcode.FROM_F16: "{ .reg .b16 h0, h1; mov.b32 {h0, h1}, $1; cvt.f32.f16 $0, h%s; }",
    # Turing lacks cvt.rn.f16x2.f32. For later GPUs, ptxas makes that one instruction of these three.
    Opcode.PACK_F16: "{ .reg .b16 h0, h1; cvt.rn.f16.f32 h0, $1; cvt.rn.f16.f32 h1, $2; mov.b32 $0, {h0, h1}; }",
    Opcode.PACK_BF16: "cvt.rn.bf16x2.f32 $0, $2, $1;",
    Opcode.SHUFFLE: "shfl.sync.idx.b32 $0, $1, $2, 31, 0xffffffff;",
    Opcode.SHUFFLE_XOR: "shfl.sync.bfly.b32 $0, $1, %s, 31, 0xffffffff;",
}
_ACCESS_TYPES = {1: "u8", 2: "u16", 4: "b32", 8: "v2.b32", 16: "v4.b32"}  # by size


def emit(opcode: Opcode, constants: tuple[Any, ...], results: Sequence[type], operands: Sequence[Any]) -> Any:
    """Adds an instruction to the kernel that is being lowered, and returns its results."""
    is_access = opcode in MEMORY_ACCESSES
    if is_access:
        buffer, index, *stored = operands
        space = "shared" if utils.is_smem_ref(buffer) else "global"
        text = _spell_access(opcode, space, *constants)
        registers = [_address(buffer, space, index, size=constants[0])]
        registers += [value.registers.item() for value in stored]
    else:
        text = _spell_mma(*constants) if opcode is Opcode.MMA else _TEMPLATES[opcode] % constants
        registers = [value.registers.item() for value in operands]
    is_collective = opcode in COLLECTIVES
    values = utils.inline_ptx(
        text,
        *registers,
        result_types=[utils.dtype_to_ir_type(np.dtype(dtype)) for dtype in results],
        has_side_effects=is_access or is_collective,
        convergent=is_collective,
    )
    return tuple(
        mgpu.FragmentedArray.splat(value, (), is_signed=utils.is_signed(dtype))
        for value, dtype in zip(values or (), results, strict=True)
    )


def _address(buffer: Any, space: str, index: Any, size: int) -> Any:
    i64 = ir.IntegerType.get_signless(64)
    pointer = utils.memref_ptr(buffer)
    if space == "global":
        pointer = llvm.addrspacecast(llvm.PointerType.get(1), pointer)
    start = llvm.ptrtoint(i64, pointer)
    offset = arith.muli(arith.extui(i64, index.registers.item()), utils.c(size, i64))
    return arith.addi(start, offset)


def _spell_access(opcode: Opcode, space: str, size: int, offset: int) -> str:
    words = max(1, size // 4)
    type = _ACCESS_TYPES[size]
    if opcode is Opcode.STORE:
        source = "$1" if words == 1 else _vectors(words, first=1)
        return f"st.{space}.{type} [$0+{offset}], {source};"
    destination = "$0" if words == 1 else _vectors(words)
    if opcode is Opcode.LOAD_MATRICES:
        return f"ldmatrix.sync.aligned.m8n8.x4.shared.b16 {destination}, [$4+{offset}];"
    hint = ".nc.L1::no_allocate" if opcode is Opcode.LOAD_ONCE else ""
    return f"ld.{space}{hint}.{type} {destination}, [${words}+{offset}];"


def _spell_mma(row_tiles: int, runs: int, type: str) -> str:
    terms = runs * (16 if type == "s8" else 8)
    sums = "s32" if type == "s8" else "f32"
    operands = _vectors(2 * row_tiles, row_tiles * runs, runs, 2 * row_tiles)
    return f"mma.sync.aligned.m{8 * row_tiles}n8k{terms}.row.col.{sums}.{type}.{type}.{sums} {operands};"


def _vectors(*counts: int, first: int = 0) -> str:
    """Spells consecutive operands as vectors, each of so many registers."""
    numbers = itertools.count(first)
    vectors = []
    for count in counts:
        names = ", ".join(f"${number}" for number in itertools.islice(numbers, count))
        vectors.append(f"{{{names}}}")
    return ", ".join(vectors)
