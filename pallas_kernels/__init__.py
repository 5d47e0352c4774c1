"""Kernels for NVIDIA GPUs, written in Pallas's Mosaic GPU. Arrays go in and arrays come out.

A kernel is written for one thread, as in CUDA, so its values are scalars. The package `threads` has the loads, stores,
shuffles and other instructions that a thread can use beyond JAX's arithmetic.
"""
