"""Pads a request's short ID lists to the length with which the model was published.

Every int64 is a valid ID, so only another input can tell a model which entries are padding. Names
say which: the list `history` has `history_mask` or `history/mask`, or else weights named likewise.
"""

import dataclasses
import re
from collections.abc import Mapping, Sequence, Sized
from typing import Any

import numpy as np

from jmemlayer.serving.artifacts.manifest import ID, Tensor
from jmemlayer.serving.artifacts.tensors import as_ids


@dataclasses.dataclass(frozen=True)
class PaddedList:
    """Inputs that have an entry for each member of one list."""

    members: tuple[Tensor, ...]  # IDs come first.
    mask: Tensor | None  # The member that a request may leave out. Without one, weights are 0.

    def pad(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Those of its members that need it, at full length, with zeros as padding."""
        given = [tensor for tensor in self.members if tensor.name in inputs]
        if self.members[0] not in given:
            return {}  # The check of all inputs names it.
        if len(given) == len(self.members) and all(_is_full(t, inputs[t.name]) for t in given):
            return {}
        first, longest = given[0].name, given[0].shape[0]
        padded, lengths = {}, None
        for tensor in given:
            padded[tensor.name], own = _padded(tensor, inputs[tensor.name])
            if lengths is not None and not np.array_equal(own, lengths):
                raise ValueError(
                    f"the input {tensor.name!r} must have an entry for each ID of {first!r}"
                )
            lengths = own
        if self.mask and self.mask not in given:
            padded[self.mask.name] = np.arange(longest) < np.asarray(lengths)[:, None]
        return padded


def find_lists(tensors: Sequence[Tensor]) -> list[PaddedList]:
    """The ID lists among a model's inputs whose padding the model can recognise."""
    marks = []
    for tensor in tensors:
        named = re.fullmatch(r"(?:(.*)[_/])?(mask|weights)", tensor.name)
        if named and len(tensor.shape) == 1 and tensor.dtype != ID:
            marks.append((named[1] or "", named[2], tensor))
    lists, free = [], list(tensors)
    # `history_tags_mask` takes its inputs before `history_mask` can, and a mask before weights.
    for stem, kind, mark in sorted(marks, key=lambda mark: (-len(mark[0]), mark[1])):
        members = [
            tensor
            for tensor in sorted(free, key=lambda tensor: tensor.dtype != ID)
            if (not stem or re.match(rf"{re.escape(stem)}([_/]|$)", tensor.name))
            and (tensor.shape[:1], tensor.per_request) == (mark.shape, mark.per_request)
        ]
        if mark in members and members[0].dtype == ID:
            lists.append(PaddedList(tuple(members), mark if kind == "mask" else None))
            free = [tensor for tensor in free if tensor not in members]
    return lists


def pad(lists: Sequence[PaddedList], inputs: Mapping[str, Any]) -> dict[str, Any]:
    """`inputs`, which are named as in the manifest, with each of `lists` at its full length."""
    padded = dict(inputs)
    for each in lists:
        padded |= each.pad(inputs)
    return padded


def _is_full(tensor: Tensor, value: Any) -> bool:
    return getattr(value, "shape", ())[1:] == tensor.shape


def _padded(tensor: Tensor, value: Any) -> tuple[Any, np.ndarray]:
    """`value` at full length, and the length that each of its rows had."""
    what, longest = f"the input {tensor.name!r}", tensor.shape[0]
    if isinstance(value, list) and len({len(r) for r in value if isinstance(r, Sized)}) > 1:
        arrays, lengths = zip(*(_padded(tensor, [row]) for row in value), strict=True)
        return np.concatenate(arrays), np.concatenate(lengths)
    array = np.asarray(as_ids(what, value) if tensor.dtype == ID else value)
    if tensor.per_request and array.ndim == len(tensor.shape):
        array = array[None]  # The one list of a request needs no axis of its own.
    if array.ndim != 1 + len(tensor.shape) or array.shape[2:] != tensor.shape[1:]:
        wanted = ["n", f"up to {longest}", *tensor.shape[1:]]
        raise ValueError(f"{what} must have shape {wanted}, not {list(array.shape)}")
    if array.shape[1] > longest:
        raise ValueError(
            f"{what} is a list of {array.shape[1]:,}, and the model takes at most {longest:,}:"
            " send those that matter most, or publish the model with a longer example"
        )
    padded = np.zeros((len(array), *tensor.shape), array.dtype)
    padded[:, : array.shape[1]] = array
    return padded, np.full(len(array), array.shape[1])
