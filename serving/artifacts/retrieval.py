"""What a model says at publishing in order to recommend, and the functions that are made of it."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jmemlayer.layers.memory_layer import MemoryLayer
from jmemlayer.layers.table_layer import table_layers
from jmemlayer.serving.artifacts import tensors
from jmemlayer.serving.artifacts.defaults import Completer
from jmemlayer.serving.artifacts.manifest import ID, Index, Manifest, Tensor
from jmemlayer.serving.artifacts.staging import Stages
from jmemlayer.serving.encoding.spelling import check_id_bytes
from jmemlayer.table.ids import Int64


@dataclasses.dataclass(frozen=True)
class Retrieval:
    """How a published model recommends: a search makes a shortlist, and `score_fn` ranks that.

    Attributes:
        table: The path of the layer whose rows are searched, such as "memory" or "items/cache".
        query: `query(model, inputs)` gets the per-request inputs, and returns `[1, dim]`; or
            `[1, labels, dim]`, with a vector for each label. The shortlist has the rows with the
            largest inner products.
        candidates: `candidates(ids, features)` gets the shortlist's IDs and their cached features,
            and returns the inputs that have a row for each candidate. It may leave out those with
            defaults, and is not needed if that leaves only the ID.
        labels: What can rank, by default the first: the names of outputs, or of the columns of the
            output "scores". By default, the encoding's labels, or else "scores".
        id_bytes: The room for an ID's text among the table's features. See `spell_ids`.

    Example:
        >>> from jmemlayer import serving
        >>> def query(model, inputs):
        ...     return model.users(inputs["user"])
        >>> retrieval = serving.Retrieval("memory", query)  # For `publish` or `Streamer`.
    """

    table: str
    query: Callable[[Any, Any], Array]
    candidates: Callable[[Int64, Int64], Mapping[str, Any]] | None = None
    labels: Sequence[str] | None = None
    id_bytes: int = 0


def stage_query(
    retrieval: Retrieval, model: Any, request: Mapping[str, Any], scoring: Manifest
) -> tuple[Stages, Manifest]:
    """The traced query of a `request`, and a manifest with all that it and the scores need."""
    layers = table_layers(model)
    if retrieval.table not in layers:
        raise ValueError(f"Retrieval.table must be one of {list(layers)}, not {retrieval.table!r}")
    check_id_bytes(retrieval.id_bytes)
    spec, labels = layers[retrieval.table].spec.quantized(), _labels(retrieval, scoring)

    def query_for_label(model: Any, inputs: Mapping[str, Any]) -> Array:
        vectors = retrieval.query(model, inputs["request"])
        shapes = (1, spec.dim), (1, len(labels), spec.dim)
        if (shape := getattr(vectors, "shape", type(vectors).__name__)) not in shapes:
            raise ValueError(
                f"Retrieval.query must return an array of shape {shapes[0]} or {shapes[1]}, to"
                f" match the rows of {retrieval.table!r}, not {shape}"
            )
        by_label = jnp.broadcast_to(vectors.reshape(-1, spec.dim), shapes[1][1:])
        return by_label.astype(jnp.float32)[inputs["label"]]

    examples = {"label": np.zeros(1, np.int32), "request": dict(request)}
    stages = Stages(model, query_for_label, examples, ["request"], None)
    query = stages.manifest
    tables = scoring.tables | query.tables | {retrieval.table: spec}
    return stages, dataclasses.replace(
        scoring,
        parameters=tuple(dict.fromkeys(scoring.parameters + query.parameters)),
        tables=tables,
        caches=tuple(path for path in tables if isinstance(layers[path], MemoryLayer)),
        index=Index(retrieval.table, labels, retrieval.id_bytes, query.reads),
    )


def candidate_inputs(retrieval: Retrieval, manifest: Manifest) -> Callable[..., tuple[Array, ...]]:
    """A function of the words of a shortlist's IDs and features: its inputs, as in the manifest."""
    wanted = [tensor for tensor in manifest.inputs if not tensor.per_request]
    defaults = Completer(manifest).defaults
    required = [tensor for tensor in wanted if tensor.name not in defaults]
    if not retrieval.candidates and [(t.dtype, t.shape) for t in required] != [(ID, ())]:
        raise ValueError(
            f"a candidate has the inputs {[t.name for t in required]}, and a search gives only its"
            " ID. Take the others from its cached features, as in Retrieval(candidates=lambda ids,"
            ' features: {"item": ids, "author": features[:, 0]}), or give them defaults.'
        )
    candidates = retrieval.candidates or (lambda ids, features: {required[0].name: ids})

    def inputs(ids: Array, features: Array) -> tuple[Array, ...]:
        given = tensors.named_leaves(candidates(Int64(ids), Int64(features)))
        names = [tensor.name for tensor in wanted]
        if given.keys() - names or {tensor.name for tensor in required} - given.keys():
            raise ValueError(
                f"Retrieval.candidates must return the inputs {names}, not {list(given)}"
            )
        return tuple(
            _checked(tensor, given[tensor.name], ids.shape[0])
            if tensor.name in given
            else _repeated(tensor, defaults[tensor.name], ids.shape[0])
            for tensor in wanted
        )

    return inputs


def _labels(retrieval: Retrieval, scoring: Manifest) -> tuple[str, ...]:
    labels = retrieval.labels or (scoring.encoding or {}).get("labels") or ["scores"]
    return (labels,) if isinstance(labels, str) else tuple(labels)


def _checked(tensor: Tensor, value: Any, count: Any) -> Array:
    if isinstance(value, Int64) != (tensor.dtype == ID) or value.shape != (count, *tensor.shape):
        raise ValueError(
            f"Retrieval.candidates must return {tensor.name!r} as {tensor.dtype}"
            f"{['n', *tensor.shape]}, not {jax.eval_shape(lambda: value)}"
        )
    return value.words if tensor.dtype == ID else value.astype(tensor.dtype)


def _repeated(tensor: Tensor, row: np.ndarray, count: Any) -> Array:
    (words,) = tensors.conform([tensor], {tensor.name: row})
    return jnp.broadcast_to(words, (count, *words.shape[1:]))
