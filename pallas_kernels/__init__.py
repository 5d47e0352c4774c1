"""Kernels for NVIDIA GPUs, in Pallas's Mosaic GPU. Arrays go in and arrays come out.

A kernel is written for one thread: its values are scalars, and `threads` has what a thread can do beyond arithmetic.
"""
