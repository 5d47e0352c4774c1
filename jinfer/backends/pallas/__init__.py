"""The back end for NVIDIA's GPUs, on the kernels in `pallas_kernels`.

Mosaic GPU is slow to import and needs a recent JAX. So `backend`, `catalogue`, `requirements` and `self_check` load
without it, and the modules that call kernels are imported only when an op runs.
"""
