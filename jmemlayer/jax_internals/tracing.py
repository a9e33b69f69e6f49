"""Questions about the transformation that JAX is running."""

import jax
import jax.numpy as jnp


def is_tracing() -> bool:
    return isinstance(jnp.zeros(()), jax.core.Tracer)
