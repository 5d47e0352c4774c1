"""Choosing among GPUs, with stand-ins for NVIDIA's libraries and for JAX's back ends."""

import ctypes
import os
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import jax
import pytest

from jinfer.backends.pallas import self_check
from jinfer.backends.pallas.catalogue import Kernel
from jinfer.cli import bench, chat, perplexity, serve
from jinfer.cli.flags import Parser
from jinfer.devices import cuda, gpus, runtime
from jinfer.devices.devices import find_machine, jax_device
from jinfer.errors import JinferError
from jinfer.options.devices import DeviceOptions
from pallas_kernels.target import Target

# With the signatures of cuda.h and nvml.h. CUDA counts the fastest GPU first, and NVML goes by the bus.
LIBRARIES = r"""
#include <stdio.h>
#include <string.h>
static const char *models[] = {"RTX 4090", "RTX 3090", "RTX 2080 Ti"};
static const char *addresses[] = {"0000:0A:00.0", "0000:01:00.0", "0001:01:00.0"};
static long current;
int asked, contexts, major;
int cuInit(unsigned flags) { asked = 1; return flags; }
int cuDeviceGetCount(int *count) { *count = 3; return !asked; }
int cuDeviceGet(int *gpu, int ordinal) { *gpu = 10 + ordinal; return 0; }
int cuDeviceGetName(char *out, int size, int gpu) { snprintf(out, size, "%s", models[gpu - 10]); return 0; }
int cuDeviceGetPCIBusId(char *out, int size, int gpu) { snprintf(out, size, "%s", addresses[gpu - 10]); return 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int gpu) { *bytes = (size_t)(34 - gpu) << 30; return 0; }
int cuDeviceGetAttribute(int *value, int which, int gpu) { *value = which == 75 ? major : 6; return 0; }
int cuDevicePrimaryCtxRetain(long *out, int gpu) { contexts |= 1 << (gpu - 10); *out = gpu; return 0; }
int cuDevicePrimaryCtxRelease_v2(int gpu) { return 0; }
int cuCtxPushCurrent_v2(long context) { current = context; return 0; }
int cuCtxPopCurrent_v2(long *out) { return 0; }
int cuMemGetInfo_v2(size_t *free, size_t *total) { *free = (size_t)current << 30; return 0; }
int nvmlInit_v2(void) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetHandleByPciBusId_v2(const char *place, long *out) { *out = place[6] == 'a'; return place[3] != '0'; }
int nvmlDeviceGetMemoryInfo(long gpu, unsigned long long *memory) { memory[1] = (11ull - gpu) << 30; return 0; }
"""
PARSER = Parser("serve", "", [DeviceOptions])


class Jax:
    """It starts once, on what its settings allow."""

    def __init__(self):
        names = ("jax_cuda_visible_devices", "jax_rocm_visible_devices")
        values = dict.fromkeys(names, "all") | {"jax_platforms": None, "jax_num_cpu_devices": -1}
        self.config = SimpleNamespace(values=values, update=values.__setitem__)
        self.devices = None
        self.process_index = lambda: 0
        self.distributed = SimpleNamespace(is_initialized=lambda: False)
        self.backends_are_initialized = lambda: self.devices is not None
        self.backends = lambda: {"any": SimpleNamespace(devices=self.local_devices)}

    def local_devices(self, process=0, backend=None):
        if self.devices is None:
            values = self.config.values
            visible = values["jax_cuda_visible_devices"].replace("all", "0,1,2").split(",")
            has_cuda = self.plugins and "cuda" in (values["jax_platforms"] or "cuda")
            self.devices = [gpu(int(number)) for number in visible if has_cuda]
            self.devices += [SimpleNamespace(platform="cpu")] * max(1, values["jax_num_cpu_devices"])
        return [device for device in self.devices if backend in (None, device.platform)]

    @property
    def started(self):
        return [device.local_hardware_id for device in self.devices if device.platform == "gpu"]


def gpu(number):
    facts = {"platform": "gpu", "process_index": 0, "compute_capability": "8.6", "memory_stats": dict}
    client = SimpleNamespace(platform_version="cuda 13000", local_devices=lambda: [gpu(0)])
    return mock.Mock(local_hardware_id=number, client=client, **facts)


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    path = tmp_path_factory.mktemp("driver") / "libcuda.so.1"
    command = [os.environ.get("CXX", "c++"), "-shared", "-fPIC", "-x", "c", "-", "-o", path]
    subprocess.run(command, input=LIBRARIES, text=True, check=True)
    return path


@pytest.fixture
def world(libraries, monkeypatch):
    driver = ctypes.CDLL(libraries)
    fake = Jax()
    fake.asked, fake.contexts = (ctypes.c_int.in_dll(driver, name) for name in ("asked", "contexts"))
    fake.asked.value = fake.contexts.value = 0
    fake.major = ctypes.c_int.in_dll(driver, "major")
    fake.major.value = 8
    monkeypatch.setattr("jinfer.backends.pallas.requirements.HAS_PALLAS", True)
    monkeypatch.setattr(runtime, "_NEEDS_NUMBERS_FROM_ZERO", False)
    fake.plugins = [SimpleNamespace(value="jax_plugins.xla_cuda13")]
    for module in (gpus, cuda):
        monkeypatch.setattr(module, "load_library", lambda name, *_: None if "hip" in name else driver)
    for name in ("jax", "xla_bridge"):
        monkeypatch.setattr(runtime, name, fake)
    monkeypatch.setattr(runtime, "entry_points", lambda group: fake.plugins)
    ours = {name: value for name, value in os.environ.items() if not name.startswith(("XLA_", "JAX_", "CUDA_"))}
    with mock.patch.dict(os.environ, ours | {"XLA_CLIENT_MEM_FRACTION": "1"}, clear=True):
        yield fake


def machine_for(flags):
    return find_machine(DeviceOptions().take(PARSER.keywords(flags.split())))


def names(devices):
    return " ".join(device.name for device in devices)


@pytest.mark.parametrize(
    ("flags", "devices", "spare", "started"),
    [
        ("", "CUDA0 CUDA1 CUDA2", "", [0, 1, 2]),
        ("-dev cuda2,CUDA1", "CUDA2 CUDA1", "", [1, 2]),
        ("-dev 0A:00.0,00000001:01:00.0", "CUDA0 CUDA2", "", [0, 2]),
        ("-sm none", "CUDA0", "", [0]),
        ("-sm none -mg 1", "CUDA1", "", [1]),
        ("-sm none -mg 1 -dev CUDA1,CUDA2", "CUDA2", "", [2]),
        ("-sm none -mg 0000:01:00.0", "CUDA1", "", [1]),
        ("-ts 0,1", "CUDA0 CUDA1 CUDA2", "", [1]),
        ("-dev CUDA1 -devd 0a:00.0 -ot exps=CPU,output=CUDA1,ffn=CUDA_Host", "CUDA1", "CUDA0", [0, 1]),
        ("-ngl 0 -ot attn=cuda2", "", "CUDA2", [2]),
        ("-dev CUDA1,CPU2", "CUDA1 CPU2", "", [1]),
    ],
)
def test_only_the_gpus_that_are_named_are_initialised(world, flags, devices, spare, started):
    machine = machine_for(flags)
    assert (names(machine.devices), names(machine.spare), world.started) == (devices, spare, started)
    assert world.contexts.value == sum(1 << number for number in started)
    for number in started:
        device = machine.named(f"cuda{number}")
        assert machine.named(device.address) is device and jax_device(device).local_hardware_id == number
        assert device.free_bytes == (10 + number) << 30


@pytest.mark.parametrize("flags", ["-dev none", "-dev cpu", "-ngl 0 -dev Vulkan0", "-sm none -mg -1", "-dev CPU0,CPU3"])
def test_with_only_processors_named_no_driver_is_asked(world, flags):
    machine = machine_for(flags)
    assert (world.config.values["jax_platforms"], world.asked.value) == ("cpu", 0)
    assert names(machine.devices) == ("CPU0 CPU3" if "CPU0" in flags else "") and machine.named("none").name == "CPU"


@pytest.mark.parametrize(
    ("flags", "refusal"),
    [
        ("-dev Vulkan1", "does not use Vulkan; name NVIDIA's GPUs CUDA0.* CUDA1 at 0000:01:00.0"),
        ("-devd CUDA3", "there is no device CUDA3; the devices are CUDA0 at 0000:0a:00.0, "),
        ("-ot a=ROCm0", "there is no device ROCm0"),
        ("-dev 01:00.0", "could be any of CUDA1 at 0000:01:00.0, CUDA2 at 0001:01:00.0"),
        ("-dev CUDA0,0a:00.0", "names CUDA0 twice"),
        ("-dev CUDA0,CPU", "CPU and none stand alone"),
        ("-dev CUDA0,CPU1 -sm row", "cannot join CPU and CUDA"),
        ("-sm none -mg 3", "counts from 0 among CUDA0, CUDA1, CUDA2"),
        ("-dev CPU64", "the last virtual device is CPU63"),
    ],
)
def test_a_mistake_is_refused_before_jax_starts(world, flags, refusal):
    with pytest.raises(JinferError, match=refusal):
        machine_for(flags)
    assert world.devices is None and not world.contexts.value


def test_once_jax_has_started_it_is_taken_as_it_is(world, caplog):
    machine_for("-sm none -mg 1")
    settings = dict(world.config.values)
    variables = dict(os.environ)
    for flags in ("-sm none -mg 1", "-dev CUDA1", ""):
        assert names(machine_for(flags).devices) == "CUDA1"
    assert "CUDA0 is not used: JAX has started without it" in caplog.text
    for flags in ("-dev CUDA0", "-sm none", "-ts 1,1"):
        with pytest.raises(JinferError, match="CUDA0 cannot be used: JAX has started without it"):
            machine_for(flags)
    with pytest.raises(JinferError, match=r"no device CPU1.* JAX_NUM_CPU_DEVICES=2"):
        machine_for("-dev CPU0,CPU1")
    assert (world.config.values, dict(os.environ), world.contexts.value) == (settings, variables, 2)


def test_the_users_own_restrictions_hold(world):
    world.config.update("jax_cuda_visible_devices", "0,2")
    with pytest.raises(JinferError, match="jax_cuda_visible_devices leaves it out"):
        machine_for("-dev CUDA1")
    assert names(machine_for("").devices) == "CUDA0 CUDA2" and world.started == [0, 2]


def test_a_gpu_that_jax_passes_over_is_an_error(world):
    world.backends = dict
    with pytest.raises(JinferError, match="CUDA1 cannot be used: its driver lists it"):
        machine_for("-dev CUDA1")


@pytest.mark.parametrize(
    ("flags", "started", "is_renumbered", "warning"),
    [
        ("-dev CUDA0,CUDA1", [0, 1], False, ""),
        ("-dev CUDA2", [2], True, ""),
        ("-dev CUDA0,CUDA2", [0, 1, 2], False, "cannot leave out CUDA1"),
    ],
)
def test_jax_0_11_gets_gpus_that_are_numbered_from_zero(
    world, monkeypatch, caplog, flags, started, is_renumbered, warning
):
    monkeypatch.setattr(runtime, "_NEEDS_NUMBERS_FROM_ZERO", True)
    assert names(machine_for(flags).devices) == flags.removeprefix("-dev ").replace(",", " ")
    assert world.started == started
    assert ("mock_num_gpu_processes" in world.config.values) == is_renumbered
    assert warning in caplog.text and bool(caplog.text) == bool(warning)


@pytest.mark.parametrize("flags", ["", "-sm none", "-dev CUDA0", "-ngl 0 -devd CUDA0"])
def test_a_gpu_without_its_plugin_is_refused(world, flags):
    world.plugins.clear()
    with pytest.raises(JinferError, match=r"CUDA0 cannot be used: .* install jinfer\[cuda\].* --device CPU"):
        machine_for(flags)
    assert not machine_for("-dev CPU").devices


@pytest.mark.parametrize(("platforms", "major"), [("cpu", 8), (None, 6)])
def test_a_missing_plugin_is_a_warning_if_the_cpu_is_asked_for_or_the_gpu_is_too_old(world, caplog, platforms, major):
    world.plugins.clear()
    world.major.value = major
    world.config.update("jax_platforms", platforms)
    assert not machine_for("").devices and "CUDA2 is not used: JAX's plugin for CUDA is missing" in caplog.text
    with pytest.raises(JinferError, match=r"CUDA0 cannot be used: .* install jinfer\[cuda\]"):
        machine_for("-dev CUDA0")


@pytest.mark.parametrize("command", [serve, chat, bench, perplexity])
def test_the_list_starts_no_gpu(world, capsys, command):
    command.run(["--list-devices"])
    lines = capsys.readouterr().out.splitlines()
    assert lines[1:4] == [
        "  CUDA0: RTX 4090, PCI 0000:0a:00.0 (24576 MiB, 10240 MiB free)",
        "  CUDA1: RTX 3090, PCI 0000:01:00.0 (23552 MiB, 11264 MiB free)",
        "  CUDA2: RTX 2080 Ti, PCI 0001:01:00.0 (22528 MiB)",
    ]
    assert lines[-2].startswith("  CPU3: a virtual device") and lines[-1].startswith("  CPU: ")
    assert not world.started and not world.contexts.value


@pytest.mark.parametrize(("visible", "seen"), [(None, "1"), ("3,GPU-5f2c,0", "GPU-5f2c")])
def test_kernels_are_checked_on_the_gpu_in_question(world, monkeypatch, tmp_path, visible, seen):
    os.environ.update({"JINFER_CACHE": str(tmp_path)} | ({"CUDA_VISIBLE_DEVICES": visible} if visible else {}))
    monkeypatch.setattr(self_check, "run_apart", run := mock.Mock(return_value=[]))
    self_check.prove([Kernel.named("experts")], "pallas", Target(), gpu(1))
    assert run.call_args.args[3]["CUDA_VISIBLE_DEVICES"] == seen


def test_virtual_devices_are_jaxs_own():
    machine = machine_for("-dev CPU3,cpu1")
    assert [jax_device(device) for device in (*machine.devices, machine.host)] == [jax.devices()[i] for i in (3, 1, 0)]


@pytest.mark.slow
def test_jax_itself_reads_the_restriction(libraries):
    code = """
import types
from jax._src import xla_bridge
from jinfer.options.devices import DeviceOptions
from jinfer.devices import devices, runtime
runtime.entry_points = lambda group: [types.SimpleNamespace(value="jax_plugins.xla_cuda13")]
runtime._NEEDS_NUMBERS_FROM_ZERO = False
xla_bridge.hardware_utils.has_visible_nvidia_gpu = lambda: True
xla_bridge._init_backend = lambda name: exit(f"{name} {xla_bridge._options_from_jax_configs(name)['visible_devices']}")
devices.find_machine(DeviceOptions(device=("0001:01:00.0", "CUDA1")))
"""
    environment = os.environ | {"LD_LIBRARY_PATH": str(libraries.parent), "JAX_PLATFORMS": ""}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert done.stderr.splitlines()[-1] == "cuda [1, 2]"
