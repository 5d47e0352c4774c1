"""What the kernels are built for, and the sizes of their tiles."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    """`scripts/gpu-check` sweeps the sizes. None of them may depend on the batch, or a row's bits would."""

    capability: int = 86  # the compute capability, as in sm_86
    interpret: bool = False
    few_tokens: int = 4  # that share one pass over the weights in the few-row matmul
    few_slices: int = 16  # threads that share a matrix row there
    few_depth: int = 1  # matrix rows of a thread there
    tensor_tokens: int = 64  # of a warp in the tensor-core matmul
    tensor_depth: int = 2  # tiles of 16 matrix rows of a warp there
    expert_tokens: int = 32  # in place of `tensor_tokens`, where an expert has few
    attention_warps: int = 1024  # that share the context of a decoding token

    @property
    def is_turing(self) -> bool:
        """Turing's tensor cores take half as many terms at a time as later ones, and no BF16."""
        return self.capability < 80
