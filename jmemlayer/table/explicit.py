"""Lets code that is written for automatic sharding run on a mesh with explicit axes."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.sharding import AbstractMesh, PartitionSpec


def automatic(
    function: Callable[..., Any],
    layout: Callable[[Any], Any],
    *args: Any,
    mesh: AbstractMesh | None = None,
) -> Any:
    """`function(*args)` under `mesh`, or that of the arguments, with no axis explicit.

    `layout` maps the shapes of the results to their `PartitionSpec`s on the explicit axes.
    """
    meshes = [mesh] if mesh else [jax.typeof(x).sharding.mesh for x in jax.tree.leaves(args)]
    explicit = next((each for each in meshes if each.explicit_axes), None)
    chosen = explicit or mesh
    with jax.sharding.use_abstract_mesh(chosen) if chosen else contextlib.nullcontext():
        if explicit is None:
            return function(*args)
        wrap = functools.partial(jax.sharding.auto_axes, function, axes=explicit.explicit_axes)
        shapes = jax.eval_shape(wrap(out_sharding=PartitionSpec()), *args)
        return wrap(out_sharding=layout(shapes))(*args)


def like(batch: Array) -> Callable[[Any], Any]:
    """The layout in which what has `batch`'s shape in front is sharded as it is, and no more."""

    def spec(result: Any) -> PartitionSpec:
        shaped_alike = result.shape[: batch.ndim] == batch.shape
        return jax.typeof(batch).sharding.spec if shaped_alike else PartitionSpec()

    return functools.partial(jax.tree.map, spec)


def spread(results: Any) -> Any:
    """The layout that splits the first axis over all explicit axes, where they divide it."""
    mesh = jax.sharding.get_abstract_mesh()
    split, whole = PartitionSpec(mesh.explicit_axes), PartitionSpec()
    return jax.tree.map(lambda result: whole if len(result) % mesh.size else split, results)


def is_whole(array: Any) -> bool:
    """Whether a kernel may take `array`. It would gather one that is spread over devices."""
    return not jax.typeof(array).sharding.mesh.explicit_axes
