"""The model that the kernels are written in: blocks of 128 threads, each of which holds scalars."""
