"""GPUs that XLA can compile for without having them."""

from typing import Any, NamedTuple

from jax.experimental import topologies


class Gpu(NamedTuple):
    name: str
    cores: int
    threads: int  # of a core
    shared_kib: int  # of a block, at most


GPUS = {
    "sm_75": Gpu("NVIDIA GeForce RTX 2080 Ti", 68, 1024, 64),
    "sm_80": Gpu("NVIDIA A100-SXM4-80GB", 108, 2048, 163),
    "sm_86": Gpu("NVIDIA GeForce RTX 3090", 82, 1536, 99),
    "sm_89": Gpu("NVIDIA GeForce RTX 4090", 128, 1536, 99),
    "sm_90": Gpu("NVIDIA H100 80GB HBM3", 132, 2048, 227),
    "sm_120": Gpu("NVIDIA GeForce RTX 5090", 170, 1536, 99),
}


def absent_devices(architecture: str, count: int) -> list[Any]:
    """A process can compile for only one architecture. The figures that only steer XLA's heuristics are a 3090's."""
    gpu = GPUS[architecture]
    major, minor = divmod(int(architecture.removeprefix("sm_")), 10)
    extension = "ACCELERATED_FEATURES" if major >= 9 else "NONE"
    description = f"""
        platform_name: "CUDA" device_description_str: "{gpu.name}"
        gpu_device_info {{
            cuda_compute_capability {{ major: {major} minor: {minor} feature_extension: {extension} }}
            core_count: {gpu.cores} threads_per_core_limit: {gpu.threads}
            threads_per_block_limit: 1024 threads_per_warp: 32
            shared_memory_per_block: 49152 shared_memory_per_block_optin: {gpu.shared_kib << 10}
            shared_memory_per_core: {gpu.shared_kib + (major >= 8) << 10}
            registers_per_core_limit: 65536 registers_per_block_limit: 65536
            block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
            fpus_per_core: 128 clock_rate_ghz: 1.7 memory_bandwidth: 936000000000
            l2_cache_size: 6291456 device_memory_size: 25769803776
        }}"""
    return topologies.get_topology_desc(platform="cuda", target_config=description, topology=f"1x1x{count}").devices
