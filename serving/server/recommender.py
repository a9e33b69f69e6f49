"""The `recommend` model: from a user and a context to the best of all cached items."""

from collections.abc import Sequence

import numpy as np

from jmemlayer.serving.artifacts.predictor import BasePredictor
from jmemlayer.serving.server import ports
from jmemlayer.serving.server.protocol import BYTES, Port, ProtocolError, Request
from jmemlayer.serving.server.service import Answer, Model

NAME = "recommend"

_DEFAULT_K = 10
_OPTIONS = (
    Port("k", "INT32", (1,), ("INT64", "UINT32", "UINT64"), optional=True),
    Port("exclude", "INT64", (-1,), ports.OTHER_ID_DATATYPES, optional=True),
    Port("by", BYTES, (1,), optional=True),
)
_ITEMS = (Port("items", BYTES, (-1,)), Port("ids", "INT64", (-1,)))


def model(predictor: BasePredictor) -> Model:
    own, scores = ports.input_ports(predictor, candidates=False), ports.output_ports(predictor)
    k, exclude, by = options = _beside(own, _OPTIONS)
    items, ids = _beside(scores, _ITEMS)

    def infer(request: Request, _: object) -> Answer:
        given = dict(request.inputs)
        count = given.pop(k.name).item() if k.name in given else request.parameters.k
        label = given.pop(by.name).item() if by.name in given else None
        excluded = given.pop(exclude.name, ())
        try:
            if encoding := predictor.encoding:
                inputs = encoding.encode_request(ports.lists_as_cells(given, encoding))
            else:
                inputs = ports.parse_text_ids(given)
            best = predictor.recommend(
                inputs, _DEFAULT_K if count is None else count, exclude=excluded, by=label
            )
        except ValueError as error:
            raise ProtocolError(str(error)) from None
        outputs = {items.name: np.asarray(best.items, object), ids.name: best.ids}
        return outputs | ports.named_outputs(predictor, best.outputs), {}

    return Model([*own, *options], [items, ids, *scores], infer)


def _beside(own: Sequence[Port], added: Sequence[Port]) -> list[Port]:
    """`added`, under names that the model does not use."""
    taken = {port.name for port in own}
    return [p._replace(name=f"{NAME}/{p.name}") if p.name in taken else p for p in added]
