"""The operations on the Pallas kernels, which the files in `ops` call when `Backend.runs` says so.

Mosaic GPU is slow to import and needs a recent JAX, so they import these modules only then. `catalogue` loads without
it, and may be imported anywhere.
"""
