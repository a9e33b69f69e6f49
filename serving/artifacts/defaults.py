"""Values for the inputs that a request leaves out, so that a model can gain one before its clients.

The manifest has each as JSON under its tensor's name: one row, or a number that fills the row.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jmemlayer.serving.artifacts import jagged, padding, tensors
from jmemlayer.serving.artifacts.manifest import ID, Manifest, Tensor
from jmemlayer.table.ids import Int64


class Completer:
    """Gives a request every input of a model, with each list at its published length."""

    def __init__(self, manifest: Manifest) -> None:
        self._inputs = manifest.inputs
        self.jagged, self.lists = _find_lists(manifest.inputs)
        self.defaults = {
            tensor.name: _as_row(tensor, manifest.defaults[tensor.name])
            for tensor in manifest.inputs
            if tensor.name in manifest.defaults
        }

    def complete(self, inputs: Mapping[str, Any], candidates: bool = True) -> dict[str, Any]:
        """Flat inputs, named as in the manifest. Without `candidates`, only the per-request ones.

        What is missing and has no default stays missing, for the check of all inputs to name.
        """
        given = tensors.named_leaves(inputs)
        groups = {
            group: parts
            for group, parts in self.jagged.items()
            if (candidates or parts[0].per_request)
            and (parts[0].name not in self.defaults or _mentions(given, group))
        }
        given = padding.pad(self.lists, jagged.padded(groups, given))
        if not (missing := self.defaults.keys() - given.keys()):
            return given
        for each in self.lists:
            # Without its IDs and a mask, a default could not line up with the rest of its list.
            names = {tensor.name for tensor in each.members}
            if names & given.keys() and not (each.mask and each.members[0].name in given):
                missing -= names
        for tensor in self._inputs:
            if tensor.name in missing and (candidates or tensor.per_request):
                rows = 1 if tensor.per_request else self._count(given)
                given[tensor.name] = self.defaults[tensor.name].repeat(rows, axis=0)
        return given

    def _count(self, given: Mapping[str, Any]) -> int:
        values = (given[t.name] for t in self._inputs if not t.per_request and t.name in given)
        value: Any = next(values, [])
        return len(value) if isinstance(value, list) or np.ndim(value) else 0


def describe(inputs: Sequence[Tensor], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """The `defaults` of `publish`, checked, as the manifest stores them."""
    if not isinstance(defaults, Mapping):
        raise TypeError(f"defaults must be a dict by input, not {type(defaults).__name__}")
    groups, lists = _find_lists(inputs)
    request: dict[str, Any] = {}
    for name, value in tensors.named_leaves(defaults).items():
        if name in groups:
            request |= _one_jagged_list(name, groups[name], value)
            continue
        # A number may stand for all the parts of an input, such as its IDs and its weights.
        parts = [t for t in inputs if _mentions([t.name], name)]
        if not parts or (len(parts) > 1 and np.ndim(value)):
            raise ValueError(
                f"defaults has {name!r}, which is not one of the inputs {[t.name for t in inputs]}"
            )
        for tensor in parts:
            row = np.asarray(value) if isinstance(value, Int64) else value
            request[tensor.name] = _one_row(row if np.ndim(row) else np.full(tensor.shape, row))
    try:
        listed = {group: parts for group, parts in groups.items() if _mentions(request, group)}
        request = padding.pad(lists, jagged.padded(listed, request))
        optional = [tensor for tensor in inputs if tensor.name in request]
        rows = tensors.conform(optional, request)
    except (TypeError, ValueError) as error:
        raise type(error)(f"defaults: {error}") from None
    if all(tensor.per_request or tensor in optional for tensor in inputs):
        raise ValueError("defaults must leave at least one input to say which the candidates are")
    return {t.name: _to_json(t, row[0]) for t, row in zip(optional, rows, strict=True)}


def _find_lists(inputs: Sequence[Tensor]) -> tuple[dict[str, list[Tensor]], list[Any]]:
    groups = jagged.groups(inputs)
    others = [tensor for tensor in inputs if tensor.name.rpartition("/")[0] not in groups]
    return groups, padding.find_lists(others)


def _mentions(names: Any, input: str) -> bool:
    return any(name == input or name.startswith(f"{input}/") for name in names)


def _one_row(value: Any) -> Any:
    return [value] if isinstance(value, list) else np.asarray(value)[None]


def _one_jagged_list(group: str, parts: Sequence[Tensor], ids: Any) -> dict[str, Any]:
    if np.ndim(ids) != 1:
        raise ValueError(f"defaults: {group!r} is a serving.Jagged, so give it a list of IDs")
    request = {part.name: ids if part.dtype == ID else np.ones(len(ids), "f4") for part in parts}
    return request | {f"{group}/offsets": np.array([0, len(ids)])}


def _to_json(tensor: Tensor, row: np.ndarray) -> Any:
    values = (np.asarray(Int64(row)) if tensor.dtype == ID else np.asarray(row)).tolist()
    # JSON has no NaN, which is a usual way to say "unknown".
    values = jax.tree.map(lambda x: x if math.isfinite(x) else str(x), values)
    flat = jax.tree.leaves(values)
    return flat[0] if len(set(flat)) == 1 else values


def _as_row(tensor: Tensor, stored: Any) -> np.ndarray:
    dtype = jnp.dtype(tensor.dtype)
    values = np.array(stored, np.float64 if jnp.issubdtype(dtype, jnp.floating) else dtype)
    return np.broadcast_to(values.astype(dtype), (1, *tensor.shape))
