"""Inputs that are lists of uneven length, as flat IDs with offsets.

An exported function needs a row for each candidate. So the lists enter it padded, beside a tensor
of their lengths, and are flattened again for the model.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jmemlayer.layers.pooling import check_offsets
from jmemlayer.serving.artifacts.manifest import ID, Tensor
from jmemlayer.table.geometry import check_count
from jmemlayer.table.ids import Int64, as_int64

LENGTHS = "jagged_lengths"  # An artifact's input "tags/jagged_lengths" marks "tags" as jagged.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Jagged:
    """An input with a list of IDs for each candidate; or, if it is per request, with one list.

    Attributes:
        ids: The lists, one after another. In `score_fn`, padding follows the last.
        offsets: List `i` is `ids[offsets[i]:offsets[i + 1]]`.
        weights: Optionally, a number for each ID.
        max_length: The longest list that a request may have. The example for `publish` needs it.

    Example:
        >>> import numpy as np
        >>> from jmemlayer import serving
        >>> tags = serving.Jagged(np.array([5, 6, 7]), np.array([0, 2, 3]), max_length=8)
        >>> [part.tolist() for part in np.split(tags.ids, tags.offsets[1:-1])]
        [[5, 6], [7]]
    """

    ids: Any
    offsets: Any
    weights: Any = None
    max_length: int | None = dataclasses.field(default=None, metadata={"static": True})


def padded_examples(inputs: Any) -> Any:
    """`inputs`, in which each `Jagged` has given way to empty lists in the artifact's form."""

    def pad(node: Any) -> Any:
        if not isinstance(node, Jagged):
            return node
        length = check_count("max_length, in an example that is Jagged,", node.max_length, 2**20)
        count = len(check_offsets(node.offsets, len(node.ids))) - 1
        parts = {"ids": Int64(np.zeros((count, length, 2), np.uint32))}
        weights = {} if node.weights is None else {"weights": np.zeros((count, length), "f4")}
        return {**parts, **weights, LENGTHS: np.zeros(count, np.int32)}

    return jax.tree.map(pad, inputs, is_leaf=lambda node: isinstance(node, Jagged | list))


def flattened(inputs: Any) -> Any:
    """The inverse of `padded_examples`, on traced arrays."""

    def is_padded(node: Any) -> bool:
        return isinstance(node, Mapping) and LENGTHS in node

    def flatten(node: Any) -> Any:
        if not is_padded(node):
            return node
        count, length = node["ids"].shape
        lengths, within = node[LENGTHS].clip(0, length), jnp.arange(length, dtype=jnp.int32)
        offsets = jnp.pad(lengths.cumsum(dtype=jnp.int32), (1, 0))
        places = jnp.where(within < lengths[:, None], offsets[:-1, None] + within, -1)

        def packed(array: Any) -> Any:
            flat = jnp.zeros((count * length, *array.shape[2:]), array.dtype)
            return flat.at[places].set(array, mode="drop", wrap_negative_indices=False)

        ids, weights = jax.tree.map(packed, (node["ids"], node.get("weights")))
        return Jagged(ids, offsets, weights, length)

    return jax.tree.map(flatten, inputs, is_leaf=is_padded)


def groups(tensors: Sequence[Tensor]) -> dict[str, list[Tensor]]:
    """Each jagged input by name, with the tensors of its IDs and of any weights."""
    names = [t.name.rpartition("/")[0] for t in tensors if t.name.endswith(f"/{LENGTHS}")]
    return {n: [t for t in tensors if t.name in (f"{n}/ids", f"{n}/weights")] for n in names}


def padded(groups: Mapping[str, Sequence[Tensor]], given: Mapping[str, Any]) -> dict[str, Any]:
    """The flat, named inputs of a request, with its jagged lists in the artifact's form."""
    inputs = dict(given)
    for group, parts in groups.items():
        if f"{group}/{LENGTHS}" in inputs:
            continue
        for name in {f"{group}/offsets", *(part.name for part in parts)} - inputs.keys():
            raise ValueError(f"the input {name!r} is missing: {group!r} is a serving.Jagged")
        try:
            inputs |= _padded_group(group, parts, inputs.pop(f"{group}/offsets"), given)
        except (TypeError, ValueError) as error:
            raise type(error)(f"the input {group!r}: {error}") from None
    return inputs


def _padded_group(
    group: str, parts: Sequence[Tensor], offsets: Any, given: Mapping[str, Any]
) -> dict[str, np.ndarray]:
    flat = {
        part.name: np.asarray(
            as_int64(given[part.name], "it") if part.dtype == ID else given[part.name]
        )
        for part in parts
    }
    shapes = {array.shape for array in flat.values()}
    if [len(shape) for shape in shapes] != [1]:
        raise ValueError(f"its IDs and weights must be flat and of one length, not {shapes}")
    offsets = check_offsets(offsets, shapes.pop()[0])
    lengths, (most,) = np.diff(offsets).astype(np.int32), parts[0].shape
    if lengths.max(initial=0) > most:
        raise ValueError(f"a list has {lengths.max()} IDs, and the model's max_length is {most}")
    listed, result = np.arange(most) < lengths[:, None], {f"{group}/{LENGTHS}": lengths}
    for name, array in flat.items():
        result[name] = np.zeros(listed.shape, array.dtype)
        result[name][listed] = array[: offsets[-1]]
    return result
