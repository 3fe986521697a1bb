"""The JAX plumbing that all ops share."""
