"""The names of the tasks."""

from benchmarks.gpu.schedule import Job
from jinfer.backends.pallas.catalogue import Kernel, kernels_for
from jinfer.ops.op_spec import EXPERTS, STREAMS, attention, delta, indexer, matmul
from jinfer.options.engine import KV_TYPES
from jinfer.weights.formats import BY_NAME
from pallas_kernels.attention import HEAD_SIZES
from pallas_kernels.delta_net import HEAD_SIZES as DELTA_SIZES
from pallas_kernels.formats import FORMATS

TINY_MODELS = [f"tiny {name}" for name in ("llama", "qwen2", "qwen3", "qwen3moe", "qwen35", "qwen35moe", "qwen4exp")]
TINY_MODELS += [f"tiny drafts {name}" for name in ("hybrid-mtp", "moe-mtp", "streams-mtp", "hybrid dflash2")]
STEPS = ["27B decode Q4", "27B decode Q6", "27B decode IQ3", "27B prefill Q6"]
STEPS += ["27B drafts verifier Q6", "27B drafts MTP Q6", "27B drafts DFlash2 Q6"]
STEPS += ["27B split decode Q6", "27B split prefill Q6"]
SEVERAL_GPUS = ["links", "traffic", "tiny layer", "tiny tensor", "tiny experts", "27B tensor", "27B layer"]
AS_TURING = " as Turing"
TURING_KERNELS = ["matmul Q4_K", "matmul Q6_K", "attention 256 6 f16 f16", "attention 128 4 bf16 q8_0"]
TIMINGS = [
    *(f"few {name}" for name in ("Q8_0", "Q6_K", "Q4_K", "Q5_K", "IQ4_XS", "IQ3_S")),
    *(f"prefill {name}" for name in ("Q8_0", "Q6_K", "Q4_K")),
    *(
        "few Q4_K 4",
        "few Q4_K 8",
        "few Q4_K 16",
        "prefill F16",
        "attention f16",
        "attention q8_0",
        "attention f16 512",
        "delta 1",
        "delta 512",
    ),
    *("experts 1", "experts 512", "sparse 8000", "sparse 64000", "sparse 8000 512", "sparse 64000 512"),
]
SWEEPS = [
    *(f"few Q4_K {sizes}" for sizes in ("few_depth=2", "slices=8", "4 few_depth=2", "8 batch_rows=32")),
    *("few Q4_K 16 batch_tokens=16", "prefill Q4_K prefill_tokens=32", "prefill Q4_K slices=8"),
    *(f"attention f16 {sizes}" for sizes in ("attention_parts=256", "attention_stripe=4")),
    *(f"experts 512 expert_tokens={tokens}" for tokens in (16, 64)),
]


def jobs_for_one_gpu(free_gib: float, workers: int) -> list[Job]:
    """A 27B is cut to the layers that fit, and leaves some room for the checks that run beside it."""
    names = list(map(str, kernels())) + [f"tensor-core {name}{AS_TURING}" for name in TURING_KERNELS]
    jobs = []
    for mix, gib in (("Q4", 24), ("Q6", 32)):
        gib = min(gib, int(0.85 * free_gib))
        jobs.append(Job("Speed", "benchmarks.gpu.whole", [f"synthetic 27B {mix} in {gib} GiB"], gib))
    jobs += [Job("Tiny models", "benchmarks.gpu.whole", [name], 1.5) for name in TINY_MODELS]
    jobs += [Job("Kernels", "benchmarks.gpu.trials", names[first::workers], 0.75) for first in range(workers)]
    jobs += [Job("Speed", "benchmarks.gpu.timing", [name], 3) for name in TIMINGS]
    return jobs + [Job("Tile sizes", "benchmarks.gpu.timing", [name], 3) for name in SWEEPS]


def kernels() -> list[Kernel]:
    """Every kernel. A tensor-core form stands for both, since its trial has rows that decode too."""
    found = [matmul(BY_NAME[name]) for name in FORMATS]
    groups = dict(zip(HEAD_SIZES, (3, 4, 6), strict=True))
    found += [attention(size, group, (type, type)) for size, group in groups.items() for type in KV_TYPES]
    found += [attention(256, 8, ("f16", "f16")), *(delta(size, 4) for size in DELTA_SIZES), EXPERTS, STREAMS]
    found += [attention(256, 12, (type, type), 4) for type in KV_TYPES]
    found += [
        attention(64, 3, ("f16", "f16"), 2),
        indexer(128, 4, "f16"),
        indexer(128, 4, "f32"),
        indexer(32, 32, "f16"),
    ]
    return [kernels_for(op)[-1] for op in found]
