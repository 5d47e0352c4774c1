"""Runs a few lines of PTX through NVIDIA's driver API, without JAX. It works on a real GPU too."""

import ctypes
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np

BLOCK = 64


class Driver:
    def __init__(self):
        self.library = ctypes.CDLL("libcuda.so.1")
        context = ctypes.c_void_p()
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        self.call("cuCtxSetCurrent", context)

    def call(self, function, *arguments):
        if status := getattr(self.library, function)(*arguments):
            raise RuntimeError(f"{function} failed with error {status}")

    def run(self, body, inputs, output_types, ptxas=False):
        """Runs a thread for each element of the inputs, which `body` finds in i0, i1 and so on.

        It returns what `body` leaves in o0, o1 and so on. With `ptxas`, the PTX is assembled for sm_86 first.
        """
        threads = len(inputs[0])
        outputs = [np.zeros(threads, dtype) for dtype in output_types]
        arrays = [*map(np.ascontiguousarray, inputs), *outputs]
        text = _kernel(body, inputs, outputs)
        module = ctypes.c_void_p()
        function = ctypes.c_void_p()
        self.call("cuModuleLoadData", ctypes.byref(module), _assemble(text) if ptxas else text.encode())
        self.call("cuModuleGetFunction", ctypes.byref(function), module, b"test")
        pointers = [ctypes.c_uint64() for _ in arrays]
        for pointer, array in zip(pointers, arrays, strict=True):
            size = ctypes.c_size_t(array.nbytes)
            self.call("cuMemAlloc_v2", ctypes.byref(pointer), size)
            self.call("cuMemcpyHtoD_v2", pointer, ctypes.c_void_p(array.ctypes.data), size)
        parameters = (ctypes.c_void_p * len(pointers))(*map(ctypes.addressof, pointers))
        self.call("cuLaunchKernel", function, threads // BLOCK, 1, 1, BLOCK, 1, 1, 0, None, parameters, None)
        for pointer, array in zip(pointers[len(inputs) :], outputs, strict=True):
            self.call("cuMemcpyDtoH_v2", ctypes.c_void_p(array.ctypes.data), pointer, ctypes.c_size_t(array.nbytes))
        return outputs


def run_alone(body):
    """Runs `body` in one block, with the thread's index in i0 and one word of output."""
    return Driver().run(body, [np.arange(BLOCK, dtype=np.uint32)], [np.uint32])[0].tolist()


def _kernel(body, inputs, outputs):
    """`body` also has `thread`, `lane`, 4 KiB of shared `tile`, and the address of each element, as in `at_i0`."""
    arrays = {f"i{i}": array for i, array in enumerate(inputs)} | {f"o{i}": array for i, array in enumerate(outputs)}
    before = []
    after = []
    for name, array in arrays.items():
        bits = 8 * array.itemsize
        before.append(f".reg .b{bits} {name}; .reg .b64 at_{name}; ld.param.u64 at_{name}, [array_{name}];")
        before.append(f"mad.wide.u32 at_{name}, index, {array.itemsize}, at_{name};")
        if name.startswith("i"):
            before.append(f"ld.global.b{bits} {name}, [at_{name}];")
        else:
            after.append(f"st.global.b{bits} [at_{name}], {name};")
    parameters = ", ".join(f".param .u64 array_{name}" for name in arrays)
    lines = [
        ".version 7.8\n.target sm_80\n.address_size 64",
        ".func (.param .b32 result) twice(.param .b32 x) {",
        "  .reg .b32 r; ld.param.b32 r, [x]; add.s32 r, r, r; st.param.b32 [result], r; ret;",
        "}",
        f".visible .entry test({parameters}) {{",
        ".shared .align 16 .b8 tile[4096]; .reg .b32 thread, lane, index, t<8>; .reg .b64 w; .reg .pred p, q;",
        "mov.u32 thread, %tid.x; mov.u32 lane, %laneid; mov.u32 index, %ctaid.x;",
        f"mad.lo.u32 index, index, {BLOCK}, thread;",
        *before,
        body,
        *after,
        "ret;\n}\n",
    ]
    return "\n".join(lines)


def _assemble(text):
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder) / "test.ptx"
        cubin = Path(folder) / "test.cubin"
        source.write_text(text)
        subprocess.run([shutil.which("ptxas"), "-arch=sm_86", source, "-o", cubin], check=True)
        return cubin.read_bytes()
