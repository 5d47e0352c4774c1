"""The GPU that the kernels are built for, and the sizes of their tiles."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    """A GPU architecture with its tile sizes, which `scripts/gpu-check` sweeps.

    No size may depend on the batch, or a row's bits would.
    """

    capability: int = 86  # the compute capability, as in sm_86
    interpret: bool = False  # run the kernels in the interpreter, on the CPU
    slices: int = 16  # the partial sums of a matrix row, each of which has a thread in the GEMV
    few_tokens: int = 4  # the tokens that share one pass over the weights in the GEMV
    few_depth: int = 1  # the matrix rows of each thread in the GEMV
    quantizing_depth: int = 2  # the same where a gated GEMV quantizes its result, for which a block has more rows
    least_quantized_rows: int = 8192  # a smaller matrix would then have too few blocks to fill the GPU
    batch_tokens: int = 8  # the tokens of a thread block in the GEMM for drafts and small batches
    batch_rows: int = 16  # the matrix rows of such a block
    prefill_tokens: int = 64  # the tokens of a thread block in a prefill's GEMM
    expert_tokens: int = 32  # the same for an expert, which has fewer tokens
    attention_parts: int = 512  # the parts into which the contexts of all KV heads together are cut, at most
    attention_stripe: int = 8  # the consecutive pages that go to one part, on the tensor cores
    attention_section: int = 16  # the parts that one thread block takes in a prefill

    @property
    def is_turing(self) -> bool:
        """Turing's tensor cores take half as many terms at a time as later ones, and no BF16."""
        return self.capability < 80


def ceil_div(count: int, size: int) -> int:
    """Returns how many tiles of `size` cover `count`."""
    return -(-count // size)


def round_up(count: int, size: int) -> int:
    return ceil_div(count, size) * size
