"""Every use of behaviour that JAX does not promise to keep."""
