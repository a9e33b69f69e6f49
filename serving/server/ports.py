"""A predictor's inputs and outputs as the protocol's tensors, and back."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jmemlayer.serving.artifacts import jagged, tensors
from jmemlayer.serving.artifacts.manifest import ID, Tensor
from jmemlayer.serving.artifacts.predictor import BasePredictor
from jmemlayer.serving.encoding.cells import CellError
from jmemlayer.serving.encoding.features import Encoding, Feature
from jmemlayer.serving.id_rules import encode_ids
from jmemlayer.serving.server.protocol import BYTES, DTYPES, Port, datatype_of

# A narrower integer or a float may have lost some of an ID's bits.
OTHER_ID_DATATYPES = ("UINT64", BYTES)
# FP32 is not among them, since it would round a Unix time by minutes.
_OTHER_TIME_DATATYPES = ("UINT64", "INT32", "UINT32", "FP64", BYTES)


def input_ports(predictor: BasePredictor, candidates: bool = True) -> list[Port]:
    """Without `candidates`, only those that a request has one row of."""
    if encoding := predictor.encoding:
        return [p for p in _column_ports(encoding) if candidates or p.name in encoding.per_request]
    wanted = (tensor for tensor in predictor.manifest.inputs if candidates or tensor.per_request)
    return [_tensor_port(predictor, tensor) for tensor in wanted]


def output_ports(predictor: BasePredictor) -> list[Port]:
    return [Port(t.name, datatype_of(t.dtype), (-1, *t.shape)) for t in predictor.manifest.outputs]


def named_outputs(predictor: BasePredictor, scored: Any) -> dict[str, np.ndarray]:
    return scored if predictor.manifest.returns_dict else {"scores": scored}


def lists_as_cells(inputs: Mapping[str, np.ndarray], encoding: Encoding) -> dict[str, np.ndarray]:
    """A request's own list may come as a flat tensor of its members, which is one cell."""
    flat = (f.name for f in encoding.context if f.name in inputs and inputs[f.name].shape != (1,))
    return {**inputs, **{name: inputs[name].reshape(1, -1) for name in flat}}


def parse_text_ids(inputs: Mapping[str, np.ndarray]) -> dict[str, Any]:
    parsed: dict[str, Any] = dict(inputs)
    for name, array in inputs.items():
        if array.dtype == object:
            try:
                parsed[name] = encode_ids(array)
            except CellError as error:
                raise CellError(error.cause, error.row, name) from None
    return parsed


def _column_ports(encoding: Encoding) -> list[Port]:
    def rows(name: str) -> int:
        return 1 if name in encoding.per_request else -1

    ids = (encoding.user, encoding.item)
    ports = [Port(name, "INT64", (rows(name),), OTHER_ID_DATATYPES) for name in ids]
    ports += [_feature_port(feature, rows(feature.name)) for feature in encoding.features]
    if encoding.time is not None:
        ports.append(Port(encoding.time, "INT64", (1,), _OTHER_TIME_DATATYPES, optional=True))
    return ports


def _feature_port(feature: Feature, rows: int) -> Port:
    usual = {"number": "FP32", "vector": "FP32", "integer": "INT64"}.get(feature.kind, BYTES)
    others = tuple(name for name in DTYPES if name not in (usual, "FP16", "BF16"))
    port = Port(feature.name, usual, (rows,), others, optional=True)
    if feature.kind == "list":  # It is text such as "12,39", or has an axis for its members.
        return port._replace(other_shapes=((rows, -1), (-1,)))
    if feature.kind == "vector":  # It may also be text such as "[0.1, 0.2]"; or, if alone, flat.
        flat = ((feature.length,),) if rows == 1 else ()
        return port._replace(shape=(rows, feature.length), other_shapes=((rows,), *flat))
    return port


def _tensor_port(predictor: BasePredictor, tensor: Tensor) -> Port:
    rows, optional = 1 if tensor.per_request else -1, tensor.name in predictor.manifest.optional
    others = OTHER_ID_DATATYPES if tensor.dtype == ID else ()
    fixed = Port(tensor.name, datatype_of(tensor.dtype), (rows, *tensor.shape), others, optional)
    group, _, part = tensor.name.rpartition("/")
    if part == jagged.LENGTHS:
        shape = (2 if tensor.per_request else -1,)
        return Port(f"{group}/offsets", "INT64", shape, ("INT32",), optional)
    if group in predictor.jagged:
        return fixed._replace(shape=(-1,))
    if not any(tensor in each.members for each in predictor.lists):
        return fixed._replace(shape_hint=tensors.padding_hint(tensor))
    any_length = (-1, *tensor.shape[1:])
    return fixed._replace(
        shape=(rows, *any_length),
        other_shapes=(any_length,) if tensor.per_request else (),
        optional=optional or any(tensor == each.mask for each in predictor.lists),
    )
