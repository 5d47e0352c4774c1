"""The operations on the Pallas kernels. Mosaic GPU is slow to import and needs a recent JAX, so `catalogue` and
`isolation` are the only modules here that may be imported before a GPU has been found."""
