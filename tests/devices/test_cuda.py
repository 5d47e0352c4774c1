"""GPUs, as far as stand-ins for JAX's devices and NVIDIA's driver can show them."""

import ctypes
import os
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest

from jinfer.backends.pallas import requirements
from jinfer.backends.registry import choose_backend
from jinfer.devices import cuda
from jinfer.errors import JinferError

GIB = 1 << 30
# With the signatures of cuda.h. GPU 1 has 20 GiB free. Its pool has 1 GiB of arrays, and 2 GiB that are unused.
DRIVER = """
#include <algorithm>
#include <cstddef>
static size_t used = size_t(1) << 30;
static int depth, retained; static size_t unused = size_t(2) << 30, threshold = -1; static char context, pool;
extern "C" {
int cuDeviceGet(int* gpu, int ordinal) { *gpu = 7; return ordinal == 1 ? 0 : 101; }
int cuDevicePrimaryCtxRetain(void** out, int gpu) { *out = &context; ++retained; return gpu != 7; }
int cuDevicePrimaryCtxRelease_v2(int gpu) { --retained; return gpu != 7; }
int cuCtxPushCurrent_v2(void* given) { ++depth; return given != &context; }
int cuCtxPopCurrent_v2(void** out) { *out = &context; return --depth; }
int cuCtxSynchronize() { if (used + unused > threshold) unused = 0; return depth != 1; }
int cuDeviceGetDefaultMemPool(void** out, int gpu) { *out = &pool; return gpu != 7; }
int cuMemPoolSetAttribute(void* given, int which, size_t* in) { threshold = *in; return given != &pool || which != 4; }
int cuMemPoolGetAttribute(void* given, int which, size_t* out) {
  *out = which == 5 ? used + unused : used; return given != &pool || (which != 5 && which != 7);
}
int cuMemPoolTrimTo(void* given, size_t kept) { unused = std::min(unused, kept - used); return given != &pool; }
int cuMemAllocFromPoolAsync(size_t* out, size_t size, void* given, void*) {
  if (size > size_t(22) << 30) return 2;
  *out = 5; unused = std::max(unused, size); return given != &pool;
}
int cuMemFreeAsync(size_t block, void*) { return block != 5; }
int cuMemGetInfo_v2(size_t* free, size_t* total) {
  *free = (size_t(23) << 30) - used - unused; *total = 0; return depth != 1;
}
void make_arrays(size_t size) { used += size; unused -= size; }
size_t unused_gib() { return unused >> 30; }
int held() { return depth + retained; }
}
"""


@pytest.fixture(autouse=True)
def environment():
    with mock.patch.dict(os.environ, {k: v for k, v in os.environ.items() if not k.startswith("XLA_")}, clear=True):
        yield


@pytest.fixture
def driver(tmp_path, monkeypatch):
    command = [os.environ.get("CXX", "c++"), "-shared", "-fPIC", "-x", "c++", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(command, input=DRIVER, text=True, check=True)
    monkeypatch.setattr(cuda, "_driver", lambda: ctypes.CDLL(tmp_path / "libcuda.so.1"))
    return cuda._driver()


def gpu(ordinal=1, version="cuda 13000", **stats):
    client = SimpleNamespace(platform_version=version)
    return SimpleNamespace(platform="gpu", client=client, local_hardware_id=ordinal, memory_stats=lambda: stats)


def test_free_memory_is_the_drivers_once_the_pool_has_given_back(driver):
    stats = {"bytes_limit": 24 * GIB, "bytes_in_use": GIB}
    assert cuda.free_bytes(gpu(**stats)) == 20 * GIB
    assert cuda.free_bytes(gpu(**stats, pool_bytes=3 * GIB)) == 22 * GIB
    cuda.allocate_on_demand()
    assert os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] == "cuda_async"
    assert cuda.free_bytes(gpu(**stats)) == cuda.free_bytes(gpu()) == 22 * GIB
    assert cuda.free_bytes(gpu(bytes_limit=18 * GIB, bytes_in_use=GIB)) == 17 * GIB
    assert cuda.free_bytes(gpu(version="rocm 7", **stats)) == 23 * GIB
    assert driver.held() == 0
    with pytest.raises(JinferError, match="cuDeviceGet, with error 101"):
        cuda.free_bytes(gpu(ordinal=5))


def test_each_engines_working_memory_is_reserved_until_it_is_released(driver):
    cuda.allocate_on_demand()
    cuda.reserve(gpu(), "first", 3 * GIB)
    cuda.reserve(gpu(), "second", 4 * GIB)
    assert cuda.free_bytes(gpu()) == 15 * GIB
    with pytest.raises(MemoryError, match="less free memory than the plan needs"):
        cuda.reserve(gpu(), "third", 16 * GIB)
    cuda.release(gpu(), "first")
    assert cuda.free_bytes(gpu()) == 18 * GIB
    cuda.release(gpu(), "second")
    assert cuda.free_bytes(gpu()) == 22 * GIB


def test_measuring_allocates_nothing_but_counts_all_that_is_reserved(driver):
    cuda.allocate_on_demand()
    cuda.reserve(gpu(), "engine", 3 * GIB)
    driver.make_arrays(ctypes.c_size_t(2 * GIB))
    assert cuda.free_bytes(gpu()) == 17 * GIB
    assert driver.unused_gib() == 1
    cuda.release(gpu(), "engine")


def test_the_users_own_allocator_settings_stay():
    os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = ".5"
    cuda.allocate_on_demand()
    assert [name for name in os.environ if name.startswith("XLA_")] == ["XLA_PYTHON_CLIENT_MEM_FRACTION"]


@pytest.mark.slow
@pytest.mark.parametrize("start", ["jinfer.load(path)", "jinfer.LLM(path)", "run(['serve', '--list-devices'])"])
def test_the_allocator_is_chosen_before_jax_starts(start, tiny_file):
    code = f"""
import os, sys, jinfer
from jax._src import xla_bridge
from jinfer.cli.main import run
xla_bridge._init_backend = lambda _: os._exit(40 + (os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE") == "false"))
path = sys.argv[1]
{start}
"""
    assert subprocess.run([sys.executable, "-c", code, tiny_file("qwen3")]).returncode == 41


@pytest.mark.parametrize(
    ("capability", "recent", "outcome"),
    [
        ("7.5", True, 75),
        ("8.6", True, 86),
        ("12.0", True, 120),
        ("6.1", True, "from the RTX 20 series on"),
        ("6.1", False, "from the RTX 20 series on"),
        ("gfx1100", True, "for NVIDIA's GPUs"),
    ],
)
def test_what_a_gpu_gets(capability, recent, outcome, monkeypatch, caplog):
    monkeypatch.setattr(requirements, "HAS_PALLAS", recent)
    monkeypatch.setattr("jax.local_devices", lambda: [mock.Mock(platform="gpu", compute_capability=capability)])
    chosen = choose_backend()
    if isinstance(outcome, str):
        assert chosen.name == "reference" and "will be slow" in caplog.text and outcome in caplog.text
    else:
        assert (chosen.name, chosen.target.capability, caplog.text) == ("pallas", outcome, "")


@pytest.mark.parametrize(("python", "install"), [((3, 11, 9), r"\] on Python 3.12 or later"), ((3, 12, 0), r"\]")])
def test_a_gpu_with_an_old_jax_is_refused_unless_the_reference_is_asked_for(python, install, monkeypatch):
    monkeypatch.setattr(requirements, "HAS_PALLAS", False)
    monkeypatch.setattr(requirements, "sys", SimpleNamespace(version_info=python))
    gpu = mock.Mock(platform="gpu", compute_capability="8.6")
    with pytest.raises(JinferError, match=rf"need JAX 0.11.2 .* install jinfer\[cuda{install}, or .* --device CPU"):
        choose_backend(device=gpu)
    os.environ["JINFER_KERNELS"] = "reference"
    assert requirements.target_of(gpu) is None
