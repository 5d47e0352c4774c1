"""The programming model of the kernels: thread blocks of 128 threads, each of which holds scalars.

`opcodes` lists the instructions that JAX has no name for. `ptx` spells them for NVIDIA's GPUs, and `semantics` computes
them in NumPy for the interpreter. Kernels use them through `arithmetic`, `control`, `memory` and `tensor_cores`.
"""
