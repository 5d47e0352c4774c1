"""What the kernels are built for, and the sizes of their tiles."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    """`scripts/gpu-check` sweeps the sizes. None of them may depend on the batch, or a row's bits would."""

    capability: int = 86  # the compute capability, as in sm_86
    interpret: bool = False
    slices: int = 16  # partial sums of a matrix row, each of which has a thread in the few-row matmul
    few_tokens: int = 4  # that share one pass over the weights in the few-row matmul
    few_depth: int = 1  # matrix rows of a thread there
    batch_tokens: int = 8  # of a block in the matmul for drafts and small batches
    batch_rows: int = 16  # of the matrix, likewise
    prefill_tokens: int = 64  # of a block in a prefill's matmuls
    expert_tokens: int = 32  # in their place, where an expert has few
    attention_warps: int = 1024  # that share the context of a decoding token

    @property
    def is_turing(self) -> bool:
        """Turing's tensor cores take half as many terms at a time as later ones, and no BF16."""
        return self.capability < 80
