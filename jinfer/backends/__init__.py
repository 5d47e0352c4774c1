"""The implementations of the ops: native CPU kernels and Pallas GPU kernels."""
