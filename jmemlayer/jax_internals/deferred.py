"""Calls a function that is chosen only when the program is lowered, and its devices are known.

While a program is traced, nothing says where it will run. `lax.platform_dependent` would trace
every candidate, which means importing Numba and Pallas, and it cannot tell one GPU from another.
The call also gives each candidate the same behaviour under `vmap` and in a `shard_map`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax._src.config import _check_vma
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir, xla

Type = tuple[tuple[int, ...], Any]  # A shape and a dtype.


class Target(NamedTuple):
    """What a program is compiled for."""

    platform: str | None  # "cpu", "gpu" and so on; None for an export, which may run anywhere.
    compute_capability: str | None = None

    @classmethod
    def of(cls, device: jax.Device) -> "Target":
        return cls(device.platform, getattr(device, "compute_capability", None))


def call(
    choose: Callable[[Target], Callable[..., Any]],
    results: Sequence[Type],
    *operands: Array,
    shared: int | None = None,
) -> list[Array]:
    """The results of `choose(target)(*operands)`, which have no derivative.

    Args:
        choose: It must be hashable, and equal to any other that makes the same choice.
        results: The type of each result.
        operands: Arrays.
        shared: If the function treats the entries of a batch independently, the number of operands
            that come before the batch's. `vmap` then makes one call with a longer batch.
    """
    types = tuple((tuple(shape), jnp.dtype(dtype)) for shape, dtype in results)
    return _call.bind(*operands, choose=choose, results=types, shared=shared)


def vary_alike[T](tree: T) -> T:
    """In a `shard_map`, marks all arrays as varying between devices if any does, as loops need."""
    axes = _varying([jax.typeof(leaf) for leaf in jax.tree.leaves(tree)])

    def vary(leaf: Array) -> Array:
        return lax.pcast(leaf, tuple(axes - _varying([jax.typeof(leaf)])), to="varying")

    return jax.tree.map(vary, tree) if axes else tree


def _varying(types: Sequence[Any]) -> frozenset[str]:
    return frozenset().union(*(each.manual_axis_type.varying for each in types))


def _types(*operands: Any, results: Sequence[Type], **_: Any) -> list[Any]:
    """In a `shard_map`, a result varies over each axis that any operand does."""
    varying = _varying(operands)
    mesh = jax.sharding.get_abstract_mesh()
    return [
        jax.core.ShapedArray(
            shape,
            dtype,
            sharding=jax.NamedSharding(mesh, jax.P(*[None] * len(shape))),
            manual_axis_type=jax.sharding.ManualAxisType(varying=varying),
        )
        for shape, dtype in results
    ]


def _lower(context: Any, *operands: Any, choose: Any, **_: Any) -> Any:
    _check_devices(context.module_context)
    function = choose(_target(context.module_context))
    # `_types` has accounted for how values vary between devices, which Pallas cannot do.
    plain = [a.update(manual_axis_type=jax.sharding.ManualAxisType()) for a in context.avals_in]
    rule = mlir.lower_fun(lambda *arrays: jax.tree.leaves(function(*arrays)))
    with _check_vma(False):
        return rule(context.replace(avals_in=plain), *operands)


def _check_devices(module: Any) -> None:
    """JAX lets a `shard_map` be lowered for one device, and XLA then fails without saying why."""
    mesh = getattr(module.axis_context, "mesh", None)
    devices = module.module.operation.attributes["mhlo.num_partitions"].value
    if mesh is not None and mesh.size > devices:
        raise ValueError(
            f"a table that is sharded over {mesh.size} devices is used on {devices}. To change its"
            " mesh, use jml.save and then jml.restore(path, mesh=...)."
        )


def _target(module: Any) -> Target:
    if module.lowering_parameters.for_export or len(module.platforms) > 1:
        return Target(None)
    if module.platforms[0] not in ("cuda", "rocm"):
        return Target(module.platforms[0])
    # The lowering knows its back end but not its devices, so all of those must be of one kind.
    devices = module.backend.devices() if module.backend else []
    kinds = {Target.of(device).compute_capability for device in devices}
    return Target("gpu", kinds.pop() if len(kinds) == 1 else None)


def _map(
    axis: Any, operands: Sequence[Array], dims: Sequence[int | None], **params: Any
) -> tuple[list[Array], list[int | None]]:
    results, shared = params["results"], params["shared"]
    mapped = {i: jnp.moveaxis(operands[i], dim, 0) for i, dim in enumerate(dims) if dim is not None}
    if not mapped:
        return _call.bind(*operands, **params), [None] * len(results)
    if shared is None or min(mapped) < shared or axis.size == 0:

        def one(sliced: dict[int, Array]) -> list[Array]:
            return _call.bind(*(sliced.get(i, x) for i, x in enumerate(operands)), **params)

        return lax.map(one, mapped), [0] * len(results)
    batch = [
        lax.collapse(mapped[i] if i in mapped else lax.broadcast(x, (axis.size,)), 0, 2)
        for i, x in enumerate(operands[shared:], shared)
    ]
    longer = [((axis.size * shape[0], *shape[1:]), dtype) for shape, dtype in results]
    flat = call(params["choose"], longer, *operands[:shared], *batch, shared=shared)
    stacked = [x.reshape(axis.size, *shape) for x, (shape, _) in zip(flat, results, strict=True)]
    return stacked, [0] * len(results)


_call = Primitive("jmemlayer_deferred")
_call.multiple_results = True
_call.def_impl(lambda *operands, **params: xla.apply_primitive(_call, *operands, **params))
_call.def_abstract_eval(_types)
mlir.register_lowering(_call, _lower, cacheable=False)
batching.fancy_primitive_batchers[_call] = _map
