"""The `ranker` model: from a request's tensors, through a predictor, to scores."""

import threading
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jmemlayer.serving.artifacts.predictor import BasePredictor
from jmemlayer.serving.encoding.cells import CellError
from jmemlayer.serving.server import ports
from jmemlayer.serving.server.metrics import ServerMetrics
from jmemlayer.serving.server.protocol import ProtocolError, Request
from jmemlayer.serving.server.service import PIECE_ROWS, Abandoned, Answer, Model

NAME = "ranker"


def model(predictor: BasePredictor, metrics: ServerMetrics) -> Model:
    def infer(request: Request, abandoned: threading.Event) -> Answer:
        parts = []
        for inputs in _pieces(predictor, request.inputs):
            if abandoned.is_set():
                raise Abandoned
            parts.append(ports.named_outputs(predictor, predictor.predict(inputs)))
        outputs = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        metrics.note_scores(outputs)
        return outputs, {}

    if encoding := predictor.encoding:  # Arrow sets its kernels up on first use.
        texts = (feature.name for feature in encoding.features if feature.kind != "vector")
        encoding.encode({name: ["a"] for name in (encoding.user, encoding.item, *texts)})
    return Model(ports.input_ports(predictor), ports.output_ports(predictor), infer)


def _pieces(predictor: BasePredictor, given: Mapping[str, np.ndarray]) -> Iterator[dict[str, Any]]:
    """The model's inputs, for some of the candidates at a time."""
    try:
        if encoding := predictor.encoding:
            inputs = ports.lists_as_cells(given, encoding)
            own = [encoding.item, *(f.name for f in encoding.always_on if f.name in inputs)]
        else:
            inputs = predictor.complete(ports.parse_text_ids(given))
            own = [tensor.name for tensor in predictor.manifest.inputs if not tensor.per_request]
            for name in {tensor.name for tensor in predictor.manifest.inputs} - inputs.keys():
                raise ValueError(f"the input {name!r} is missing: the rest of its list is given")
        count = len(inputs[own[0]])
        for name in (name for name in own if len(inputs[name]) != count):
            raise ValueError(
                f"the input {name!r} has {len(inputs[name])} rows, but {own[0]!r} has {count}"
            )
        for start in range(0, max(count, 1), PIECE_ROWS):
            piece = inputs | {name: inputs[name][start : start + PIECE_ROWS] for name in own}
            try:
                yield encoding.encode(piece) if encoding else piece
            except CellError as error:
                raise CellError(error.cause, start + error.row, error.column) from None
    except ValueError as error:
        raise ProtocolError(str(error)) from None
