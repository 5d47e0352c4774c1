"""Operations: each has a plain-JAX reference and picks its kernel."""
