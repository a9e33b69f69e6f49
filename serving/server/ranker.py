"""The `ranker` model: from a request's tensors, through a predictor, to scores."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jmemlayer.serving.artifacts import artifact, jagged, padding, tensors
from jmemlayer.serving.artifacts.predictor import BasePredictor
from jmemlayer.serving.encoding.cells import CellError
from jmemlayer.serving.encoding.features import Encoding, Feature
from jmemlayer.serving.id_rules import encode_ids
from jmemlayer.serving.server.metrics import ServerMetrics
from jmemlayer.serving.server.protocol import (
    BYTES,
    DTYPES,
    Port,
    ProtocolError,
    Request,
    datatype_of,
)
from jmemlayer.serving.server.service import Answer, Model
from jmemlayer.serving.streaming.live import PredictorReplica

# A narrower integer or a float may have lost some of an ID's bits.
_ID_DATATYPES = ("UINT64", BYTES)


class RankerService(PredictorReplica):
    """Serves what `open_predictor(snapshot, replaces=...)` returns."""

    name = "ranker"

    def __init__(
        self, open_predictor: Callable[..., BasePredictor], metrics: ServerMetrics
    ) -> None:
        super().__init__(self._make_ready)
        self._open_predictor, self._metrics = open_predictor, metrics
        self.model: Model | None = None

    def _make_ready(
        self, snapshot: artifact.Artifact, replaces: BasePredictor | None
    ) -> BasePredictor:
        predictor = self._open_predictor(snapshot, replaces=replaces)
        manifest, encoding = predictor.manifest, predictor.encoding
        inputs = _column_ports(encoding) if encoding else _input_ports(predictor)
        outputs = [Port(t.name, datatype_of(t.dtype), (-1, *t.shape)) for t in manifest.outputs]
        predictor.warm_up()
        if encoding:  # Arrow sets its kernels up on first use.
            encoding.encode({name: ["a"] for name in encoding.columns})
        self.model = Model(inputs, outputs, functools.partial(self._infer, predictor))
        return predictor

    def _infer(self, predictor: BasePredictor, request: Request) -> Answer:
        try:
            if encoding := predictor.encoding:
                _check_candidates(request.inputs, predictor)
                inputs = encoding.encode(_lists_as_cells(request.inputs, encoding))
            else:
                inputs = jagged.padded(predictor.jagged, _parse_text_ids(request.inputs))
                _check_candidates(inputs, predictor)
                inputs = padding.pad(predictor.lists, inputs)
        except ValueError as error:
            raise ProtocolError(str(error)) from None
        scored = predictor.predict(inputs)
        outputs = scored if predictor.manifest.returns_dict else {"scores": scored}
        self._metrics.note_scores(outputs)
        return outputs, {}


def _column_ports(encoding: Encoding) -> list[Port]:
    def shape(name: str) -> tuple[int]:
        return (1,) if name in encoding.per_request else (-1,)

    def of_feature(feature: Feature) -> Port:
        usual = {"number": "FP32", "integer": "INT64"}.get(feature.kind, BYTES)
        others = tuple(name for name in DTYPES if name not in (usual, "FP16", "BF16"))
        own = shape(feature.name)
        # A list is text such as "12,39", or has an axis for its members.
        as_members = ((*own, -1), (-1,)) if feature.kind == "list" else ()
        return Port(feature.name, usual, own, others, optional=True, other_shapes=as_members)

    ids = [
        Port(name, "INT64", shape(name), _ID_DATATYPES) for name in (encoding.user, encoding.item)
    ]
    return [*ids, *map(of_feature, encoding.features)]


def _input_ports(predictor: BasePredictor) -> list[Port]:
    lists = {tensor: each for each in predictor.lists for tensor in each.members}

    def port(tensor: artifact.Tensor) -> Port:
        rows = 1 if tensor.per_request else -1
        others = _ID_DATATYPES if tensor.dtype == artifact.ID else ()
        fixed = Port(tensor.name, datatype_of(tensor.dtype), (rows, *tensor.shape), others)
        group, _, part = tensor.name.rpartition("/")
        if part == jagged.LENGTHS:
            return Port(f"{group}/offsets", "INT64", (2 if tensor.per_request else -1,), ("INT32",))
        if group in predictor.jagged:
            return fixed._replace(shape=(-1,))
        if tensor not in lists:
            return fixed._replace(shape_hint=tensors.padding_hint(tensor))
        any_length = (-1, *tensor.shape[1:])
        return fixed._replace(
            shape=(rows, *any_length),
            other_shapes=(any_length,) if tensor.per_request else (),
            optional=tensor == lists[tensor].mask,
        )

    return [*map(port, predictor.manifest.inputs)]


def _lists_as_cells(inputs: Mapping[str, np.ndarray], encoding: Encoding) -> dict[str, np.ndarray]:
    """A request's own list may come as a flat tensor of its members, which is one cell."""
    flat = (f.name for f in encoding.context if f.name in inputs and inputs[f.name].shape != (1,))
    return {**inputs, **{name: inputs[name].reshape(1, -1) for name in flat}}


def _check_candidates(inputs: Mapping[str, np.ndarray], predictor: BasePredictor) -> None:
    if encoding := predictor.encoding:
        names = [encoding.item, *(f.name for f in encoding.always_on if f.name in inputs)]
    else:
        names = [
            t.name for t in predictor.manifest.inputs if not t.per_request and t.name in inputs
        ]
    count = len(inputs[names[0]])
    for name in names:
        if len(inputs[name]) != count:
            raise ProtocolError(
                f"the input {name!r} has {len(inputs[name])} rows, but {names[0]!r} has {count}"
            )


def _parse_text_ids(inputs: Mapping[str, np.ndarray]) -> dict[str, Any]:
    parsed: dict[str, Any] = dict(inputs)
    for name, array in inputs.items():
        if array.dtype == object:
            try:
                parsed[name] = encode_ids(array)
            except CellError as error:
                raise CellError(error.cause, error.row, name) from None
    return parsed
