"""Reads what the compilers made."""

import collections
import contextlib
import ctypes
import math
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator

from benchmarks.gpu.gpus import GPUS
from jinfer.backends.isolation import Result

_WITHOUT_KERNEL = "parameter", "get-tuple-element", "tuple", "bitcast", "opt-barrier"


def require(condition: bool, complaint: str) -> None:
    if not condition:
        raise AssertionError(complaint)


@contextlib.contextmanager
def captured_output() -> Iterator[Callable[[], str]]:
    """Mosaic prints its reports, partly from C++. Given a folder instead, it would dump every pass, which is slow."""
    with tempfile.TemporaryFile("a+") as file:

        def read() -> str:
            sys.stdout.flush()
            ctypes.CDLL(None).fflush(None)
            file.seek(0)
            return file.read()

        before = os.dup(1)
        os.dup2(file.fileno(), 1)
        try:
            yield read
        finally:
            read()
            os.dup2(before, 1)
            os.close(before)


def inspect_kernels(output: str, architecture: str) -> Result:
    """`output` has each kernel's shared memory, its PTX, and the report of ptxas."""
    codes = re.findall(r"(?ms)^\.target (\w+?)a?$.*?\.entry (\w+)_mosaic_gpu_kernel(.*?)^}", output)
    reports = re.findall(r"for (\w+)_mosaic_gpu_kernel\s+(\d+) bytes stack.*\n.*Used (\d+) registers", output)
    shared = max(map(int, re.findall(r"smem_scratch_bytes=(\d+)", output)))
    require(len(codes) == len(reports) > 0, f"there is PTX for {len(codes)} kernels, and a report for {len(reports)}")
    require(shared < GPUS[architecture].shared_kib << 10, f"a kernel needs {shared} bytes of shared memory")
    for name, stack, _ in reports:
        require(stack == "0", f"{name} spills {stack} bytes")
    for target, name, ptx in codes:
        require(target == architecture, f"{name} was compiled for {target}")
        if name == "matmul_few_rows":
            inspect_few_rows(ptx)
    return {"kernels": len(codes), "most registers": max(int(n) for *_, n in reports), "most shared KiB": shared / 1024}


def inspect_few_rows(ptx: str) -> None:
    """Weights are the loads that bypass the cache. A unit has at most one of each narrower size, and its block's."""
    widths = re.findall(r"ld\.global\.nc\.L1::no_allocate\.(\S+)", ptx)
    narrow = [width for width in widths if width != "v4.b32"]
    require(bool(widths) and len(narrow) <= len(set(narrow)) + 1, f"the few-row matmul loads its weights as {widths}")
    require("mma." not in ptx, "the few-row matmul uses the tensor cores")
    # No unpacked weight reaches memory: the stores are a partial sum for each token, and the result.
    stores = re.findall(r"\bst\.(\w+)\.(\S+)", ptx)
    require(set(stores) == {("shared", "b32"), ("global", "b32")} and len(stores) <= 8, f"its stores are {stores}")


def copied_shapes(hlo: str) -> set[tuple[int, ...]]:
    found = re.findall(r" = \w+\[([\d,]+)\]\S* copy\(", hlo)
    return {tuple(map(int, sides.split(","))) for sides in found}


def collectives(hlo: str) -> list[tuple[str, int]]:
    """Each one's kind, and the elements of its result. One that is asynchronous counts where it starts."""
    kinds = "all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute|collective-broadcast|send|recv"
    return [
        (
            kind,
            max(math.prod(map(int, filter(None, sides.split(",")))) for sides in re.findall(r"\[([\d,]*)\]", shapes)),
        )
        for shapes, kind in re.findall(rf"^ +(?:ROOT )?\S+ = (.*?) ({kinds})(?:-start)?\(", hlo, re.MULTILINE)
    ]


def largest_made(hlo: str) -> int:
    """The bytes of the largest array that comes from anything but a kernel or an argument."""
    sizes = [0]
    for _, shapes, operation, _ in _instructions(hlo):
        if operation not in (*_WITHOUT_KERNEL, "custom-call"):
            for bits, sides in re.findall(r"[a-z](\d+)\[([\d,]+)\]", shapes):
                sizes.append(int(bits) // 8 * math.prod(map(int, sides.split(","))))
    return max(sizes)


def launches_by_layer(hlo: str) -> collections.Counter[int | str]:
    """Counts each layer's kernels, XLA's own included and collectives left out. Those of no layer are "other".

    If XLA finds the GPU's memory full, it runs some of its kernels again before each use. Those runs are "repeated".
    """
    counts: collections.Counter[int | str] = collections.Counter()
    seen = set()
    for name, _, operation, attributes in _instructions(hlo):
        if operation in (*_WITHOUT_KERNEL, "constant") or operation.startswith(("all-reduce", "all-gather")):
            continue
        original = name.partition(".remat")[0]
        layer = re.search(r'op_name="[^"]*/layer_(\d+)/', attributes)
        if original in seen:
            counts["repeated"] += 1
        else:
            counts[int(layer[1]) if layer else "other"] += 1
        seen.add(original)
    return counts


def _instructions(hlo: str) -> list[tuple[str, str, str, str]]:
    """Lists the instructions of a program's entry, each as its name, shapes, operation and the rest of its line."""
    entry = hlo[hlo.index("\nENTRY") :]
    return re.findall(r"^ +(?:ROOT )?(\S+) = (.*?) ([a-z][\w-]*)\((.*)", entry, re.MULTILINE)
