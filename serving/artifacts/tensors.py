"""Inputs and outputs as flat, named tensors."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jmemlayer.serving.artifacts.manifest import ID, Tensor
from jmemlayer.table.ids import Int64, as_int64

_LEAVES = (np.ndarray, Int64, list)


def name_of(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def named_leaves(inputs: Any) -> dict[str, Any]:
    """Each array or `Int64` of a dict that may nest, under a name such as "tag/ids"."""
    if not isinstance(inputs, Mapping):
        raise TypeError(f"inputs must be a dict of named arrays, not {type(inputs).__name__}")
    named = {}

    # Dicts are walked by hand, in JAX's order, since its paths are too slow for each request.
    def visit(name: str, node: Any) -> None:
        if isinstance(node, _LEAVES):
            named[name] = node
        elif type(node) is dict:
            for key in sorted(node):
                visit(f"{name}/{key}", node[key])
        else:
            for path, leaf in jax.tree.leaves_with_path(node, is_leaf=is_tensor):
                named[f"{name}/{name_of(path)}" if path else name] = leaf

    for key in sorted(inputs):
        visit(str(key), inputs[key])
    return named


def is_tensor(node: Any) -> bool:
    return isinstance(node, Int64 | list)


def describe(name: str, example: Any, per_request: bool) -> Tensor:
    if isinstance(example, Int64):
        dtype = ID
    elif not hasattr(example, "dtype") or example.dtype.kind in "OSUMm":
        raise TypeError(f"the input {name!r} must be a numeric array or jml.int64(...)")
    elif example.dtype.kind in "iu" and example.dtype.itemsize == 8:
        raise TypeError(
            f"the input {name!r} is {example.dtype}, which JAX would truncate: wrap IDs with"
            " jml.int64, and cast anything else to int32"
        )
    else:
        dtype = "float32" if example.dtype == np.float64 else example.dtype.name
    if not example.shape:
        raise ValueError(f"the input {name!r} needs a leading axis")
    return Tensor(name, dtype, tuple(example.shape[1:]), per_request)


def abstract(tensor: Tensor, *leading: Any) -> jax.ShapeDtypeStruct:
    if tensor.dtype == ID:
        return jax.ShapeDtypeStruct((*leading, *tensor.shape, 2), np.uint32)
    return jax.ShapeDtypeStruct((*leading, *tensor.shape), jnp.dtype(tensor.dtype))


def conform(tensors: Sequence[Tensor], given: Mapping[str, Any]) -> list[np.ndarray]:
    """Flat, named inputs as the host arrays that an exported function takes. Errors name one."""
    names = [tensor.name for tensor in tensors]
    for name in sorted(given.keys() ^ names):
        cause = "is missing" if name in names else "is unknown"
        raise ValueError(f"the input {name!r} {cause}: the model takes {names}")
    return [_conform(tensor, given[tensor.name]) for tensor in tensors]


def padding_hint(tensor: Tensor) -> str:
    """Follows an error about the shape of an input that is not padded."""
    if tensor.dtype != ID or len(tensor.shape) != 1:
        return ""
    mask = tensor.name[:-3] + "mask" if tensor.name.endswith("/ids") else f"{tensor.name}_mask"
    return (
        ". A shorter list is padded only for a model that can tell padding from IDs: publish it"
        f" with a bool input named {mask!r}"
    )


def as_ids(what: str, value: Any) -> Int64:
    try:
        return as_int64(value, "it")
    except (TypeError, ValueError) as error:
        raise type(error)(f"{what}: {error}") from None


def _conform(tensor: Tensor, value: Any) -> np.ndarray:
    what = f"the input {tensor.name!r}"
    if tensor.dtype == ID:
        ids = as_ids(what, value)
        array, shape = np.asarray(ids.words), ids.shape
    elif type(value) is np.ndarray and value.dtype == tensor.dtype:
        array, shape = value, value.shape
    else:
        given, dtype = np.asarray(value), jnp.dtype(tensor.dtype)
        if not jnp.issubdtype(given.dtype, jnp.number) and given.dtype != bool:
            raise TypeError(f"{what} must be {dtype}, not {given.dtype}")
        with np.errstate(invalid="ignore", over="ignore"):
            array, shape = given.astype(dtype, copy=False), given.shape
        if not jnp.issubdtype(dtype, jnp.floating) and not np.array_equal(array, given):
            raise ValueError(f"{what} has values that do not fit {dtype}")
    if not shape or shape[1:] != tensor.shape:
        wanted = f"{what} must have shape {['n', *tensor.shape]}, not {list(shape)}"
        raise ValueError(wanted + padding_hint(tensor))
    return array
