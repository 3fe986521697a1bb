"""The ops under JAX's transformations: derivatives, `vmap`, `jit` and export."""
