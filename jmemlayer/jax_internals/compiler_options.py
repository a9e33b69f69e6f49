"""The options with which XLA compiles a model's step, and its scoring function."""

from typing import Any

import jax


def for_small_operations() -> dict[str, Any] | None:
    """For a program of hundreds of small operations.

    On a CPU, handing each to a library or to another thread costs more than it saves, so only
    matrix products are.
    """
    if jax.default_backend() != "cpu":
        return None
    return {
        "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
        "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    }
