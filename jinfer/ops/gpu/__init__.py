"""The operations on the Pallas kernels. Mosaic GPU is slow to import and needs a recent JAX, so `catalogue` is the
only module here that may be imported before a GPU has been found."""
