"""Runs a kernel's jaxpr on the CPU, all threads at once, and checks bounds, races and divergence.

Pallas's own interpreter takes the 128 threads of a block as one and the blocks in turn, so it could neither run
these kernels nor see a race in them.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from pallas_kernels.threads.buffer import Buffer, KernelFault, undefined
from pallas_kernels.threads.instruction import Instruction
from pallas_kernels.threads.opcodes import COLLECTIVES, MEMORY_ACCESSES, THREADS, WARP, Opcode
from pallas_kernels.threads.semantics import SEMANTICS, distribute_matrices


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "eq", "ne", "lt", "le", "gt", "ge")},
    **{name: getattr(np, name) for name in ("abs", "exp", "log")},
    **{name: getattr(np, f"bitwise_{name}") for name in ("and", "or", "xor")},
    "div": _divide,
    "rem": np.fmod,
    "max": np.maximum,
    "min": np.minimum,
    "shift_left": np.left_shift,
    "shift_right_arithmetic": np.right_shift,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "select_n": lambda which, no, yes: np.where(which, yes, no),
    "convert_element_type": lambda x: x,
}


def interpret(
    body: Callable[..., None],
    name: str,
    blocks: int,
    inputs: list[Any],
    shapes: list[Any],
    initial: list[Any],
    shared: int,
) -> list[Any]:
    """Runs a kernel whose outputs have these `shapes`, and start as the `initial` arrays where there are any."""
    scratch = [jax.ShapeDtypeStruct((shared,), np.int32)] if shared else []
    traced = jax.make_jaxpr(lambda *arrays: body(*map(jax.new_ref, arrays)))(*inputs, *shapes, *scratch)

    def run(inputs: Sequence[Any], initial: Sequence[Any]) -> list[np.ndarray]:
        starts = [undefined(shape) if x is None else np.asarray(x) for x, shape in zip(initial, shapes, strict=True)]
        results = [Buffer(start, writable=True) for start in starts]
        threads = np.arange(blocks * THREADS, dtype=np.int32)
        machine = _Machine(threads, [Buffer(undefined(shape), True, copies=blocks) for shape in scratch])
        buffers = [*(Buffer(np.asarray(x), writable=False) for x in inputs), *results, *machine.shared]
        try:
            with np.errstate(all="ignore"):
                machine.run(traced.jaxpr, [*traced.consts, *buffers], np.ones(blocks * THREADS, bool))
        except KernelFault as fault:
            raise KernelFault(f"{name}: {fault}") from None
        return [out.bytes.view(s.dtype).reshape(s.shape) for out, s in zip(results, shapes, strict=True)]

    return jax.pure_callback(run, shapes, inputs, initial)


class _Machine:
    """Evaluates jaxprs. A value is an array with an element for each thread. Only `active` threads have an effect."""

    def __init__(self, threads: np.ndarray, shared: list[Buffer]) -> None:
        self.shared = shared
        self._threads = threads

    def run(self, jaxpr: Any, arguments: Sequence[Any], active: np.ndarray) -> list[Any]:
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], arguments, strict=True))

        def read(atom: Any) -> Any:
            dtype = atom.aval.dtype
            return np.asarray(atom.val, dtype) if isinstance(atom, Literal) else values[atom]

        for equation in jaxpr.eqns:
            results = self._step(equation, list(map(read, equation.invars)), active)
            for variable, result in zip(equation.outvars, results, strict=True):
                values[variable] = result if isinstance(result, Buffer) else np.asarray(result, variable.aval.dtype)
        return list(map(read, jaxpr.outvars))

    def _step(self, equation: Any, operands: list[Any], active: np.ndarray) -> Sequence[Any]:
        name, params = equation.primitive.name, equation.params
        if name in _ELEMENTWISE:
            return [_ELEMENTWISE[name](*operands)]
        if "mgpu_fn" in params:
            return self._execute(params["mgpu_fn"], operands, active)
        if name == "bitcast_convert_type":
            return [operands[0].view(params["new_dtype"])]
        if name == "jit":
            return self.run(params["jaxpr"].jaxpr, operands, active)
        if name == "new_ref":
            return operands
        if name == "cond":
            results = [np.zeros((), variable.aval.dtype) for variable in equation.outvars]
            for index, branch in enumerate(params["branches"]):
                results = self._run_some(branch.jaxpr, operands[1:], active & (operands[0] == index), results)
            return results
        if name == "while":
            return self._run_loop(params, operands, active)
        raise NotImplementedError(f"the interpreter does not know {name}")

    def _run_loop(self, params: Any, operands: list[Any], active: np.ndarray) -> list[Any]:
        body_start = params["cond_nconsts"]
        carry_start = body_start + params["body_nconsts"]
        carry = operands[carry_start:]
        while True:
            (goes_on,) = self.run(params["cond_jaxpr"].jaxpr, operands[:body_start] + carry, active)
            active = active & goes_on
            if not active.any():
                return carry
            carry = self._run_some(params["body_jaxpr"].jaxpr, operands[body_start:carry_start] + carry, active, carry)

    def _run_some(self, jaxpr: Any, arguments: list[Any], active: np.ndarray, others: list[Any]) -> list[Any]:
        """Runs a branch in only those blocks that take it. The other threads keep their values in `others`."""
        kept = active.reshape(-1, THREADS).any(axis=1).repeat(THREADS)
        if not kept.any():
            return others
        arguments = [x[kept] if np.ndim(x) else x for x in arguments]
        results = [np.broadcast_to(x, active.shape).copy() for x in others]
        found = _Machine(self._threads[kept], self.shared).run(jaxpr, arguments, active[kept])
        for result, new in zip(results, found, strict=True):
            result[kept] = np.where(active[kept], new, result[kept])
        return results

    def _execute(self, instruction: Instruction, operands: list[Any], active: np.ndarray) -> Sequence[Any]:
        opcode = instruction.opcode
        if opcode in COLLECTIVES:
            groups = active.reshape(-1, THREADS if opcode is Opcode.BARRIER else WARP)
            if (groups != groups[:, :1]).any():
                raise KernelFault(f"divergence: only some threads reach {opcode.name}")
        if opcode is Opcode.THREAD_INDEX:
            return [self._threads % THREADS]
        if opcode is Opcode.BLOCK_INDEX:
            return [self._threads // THREADS]
        if opcode in MEMORY_ACCESSES:
            return self._access(instruction, operands[0], operands[1:], active)
        if opcode is Opcode.BARRIER:
            for buffer in self.shared:
                buffer.synchronise(self._threads[active][::THREADS] // THREADS)
            return []
        results = SEMANTICS[opcode](*instruction.constants, *(np.broadcast_to(x, active.shape) for x in operands))
        return [results] if len(instruction.results) == 1 else results

    def _access(self, access: Instruction, buffer: Buffer, operands: list[Any], active: np.ndarray) -> Sequence[Any]:
        size, offset = access.constants
        threads = self._threads[active]
        blocks = threads // THREADS
        index, *values = (np.broadcast_to(x, active.shape)[active] for x in operands)
        addresses = index.view(np.uint32).astype(np.int64) * size + offset
        if access.opcode is Opcode.STORE:
            stored = np.stack([value.view(np.int32) for value in values], axis=1)
            buffer.write(threads, blocks, addresses, stored.view(np.uint8)[:, :size])
            return []
        dtype = {1: np.uint8, 2: np.uint16}.get(size, np.int32)
        words = np.zeros((len(access.results), len(active)), np.int32)
        words[:, active] = buffer.read(threads, blocks, addresses, size).view(dtype).T
        if access.opcode is Opcode.LOAD_MATRICES:
            words = distribute_matrices(words)
        return list(words.view(access.results[0]))
