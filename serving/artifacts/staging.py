"""Splits a model's scoring function at its lookups, so that a predictor can run those itself.

The predictor can then use the kernels of its own machine, or fetch rows from shards. Each *stage*
computes the IDs of some lookups from the inputs and the earlier lookups; a last piece scores.
The pieces are functions of flat tuples, batched as `[requests, candidates, ...]`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jmemlayer.jax_internals.exporting import needed_inputs
from jmemlayer.layers.memory_layer import MemoryLayer
from jmemlayer.layers.table_layer import Scope, TableState, recording, table_layers
from jmemlayer.serving.artifacts import jagged, tensors
from jmemlayer.serving.artifacts.manifest import ID, Manifest, Read, Tensor
from jmemlayer.table.ids import Int64
from jmemlayer.table.lookups import miss
from jmemlayer.table.results import Lookup
from jmemlayer.table.table import Table

_REQUESTS, _CANDIDATES = jax.export.symbolic_shape("requests, candidates")


class Selection(NamedTuple):
    """Where the parameters that serving needs are, among a model's variables outside its tables."""

    places: dict[str, int]  # By name.
    variables: int

    def joined(self, other: "Selection") -> "Selection":
        return self._replace(places=self.places | other.places)

    def of(self, model: Any) -> dict[str, Array]:
        """Their values in any state of the model."""
        values = jax.tree.leaves(nnx.state(model, nnx.Not(TableState)))
        if len(values) != self.variables:
            raise ValueError("this is not the model that was traced: its variables differ")
        return {name: jnp.asarray(values[place]) for name, place in self.places.items()}


class Stages:
    """A traced `score_fn`, cut down to the parameters and lookups that its outputs need."""

    def __init__(
        self,
        model: Any,
        score_fn: Callable[..., Any],
        example_inputs: Mapping[str, Any],
        per_request: Sequence[str],
        encoding: Any,
    ) -> None:
        example_inputs = jagged.padded_examples(example_inputs)
        inputs = _describe_inputs(example_inputs, per_request)
        self._score_fn, self._inputs = score_fn, inputs
        self._input_tree = jax.tree.structure(dict(example_inputs), is_leaf=tensors.is_tensor)
        self._specs = {path: layer.spec.quantized() for path, layer in table_layers(model).items()}

        _refuse_bare_tables(model)
        served = nnx.clone(model)
        for _, module in nnx.iter_modules(served):
            module.eval()
        parts: Any = nnx.split(served, TableState, ...)
        self._graph, tables, others = parts
        # With shapes in place of arrays, a table cannot be baked into a function unnoticed.
        self._tables = jax.tree.map(_shape_of, tables)
        named, self._parameter_tree = jax.tree.flatten_with_path(others)
        self._all_parameters = [_shape_of(value) for _, value in named]

        self.abstract_inputs = tuple(
            tensors.abstract(tensor, _REQUESTS, 1 if tensor.per_request else _CANDIDATES)
            for tensor in inputs
        )
        everything = self._all_parameters, self.abstract_inputs
        outputs, keys = jax.eval_shape(self._run, *everything, None)
        self._all_reads = [(p, k) for p, each in zip(self._specs, keys, strict=True) for k in each]
        lookups = [self._abstract_lookup(index) for index in range(len(self._all_reads))]
        jaxpr = jax.make_jaxpr(self._run)(*everything, lookups).jaxpr
        self._parameters, stages = _dependencies(jaxpr, len(named), len(inputs), len(lookups))
        self._reads = sorted(stages, key=lambda index: (stages[index], index))

        reads = tuple(Read(self._all_reads[index][0], stages[index]) for index in self._reads)
        tables = {p: spec for p, spec in self._specs.items() if p in {r.table for r in reads}}
        self.manifest = Manifest(
            inputs=inputs,
            outputs=_describe_outputs(outputs),
            returns_dict=isinstance(outputs, Mapping),
            parameters=tuple(_describe_parameter(*named[index]) for index in self._parameters),
            tables=tables,
            reads=reads,
            encoding=encoding,
            caches=tuple(p for p in tables if isinstance(table_layers(model)[p], MemoryLayer)),
        )

    @property
    def selection(self) -> Selection:
        names = (tensor.name for tensor in self.manifest.parameters)
        return Selection(dict(zip(names, self._parameters, strict=True)), len(self._all_parameters))

    def abstract_arguments(self, stage: int) -> tuple[Any, ...]:
        """Those of `keys(stage)`; or, for the stage after the last, of `score`."""
        earlier = zip(self._reads, self.manifest.reads, strict=True)
        lookups = tuple(self._abstract_lookup(index) for index, r in earlier if r.stage < stage)
        return (
            tuple(self._all_parameters[i] for i in self._parameters),
            self.abstract_inputs,
            lookups,
        )

    def keys(self, stage: int) -> Callable[..., tuple[Array, ...]]:
        """A function of `(parameters, inputs, earlier lookups)`: the IDs that `stage` reads."""

        def keys(*arguments: Any) -> tuple[Array, ...]:
            flat = jax.tree.leaves(self._run_trimmed(*arguments)[1])
            reads = zip(self._reads, self.manifest.reads, strict=True)
            return tuple(flat[index] for index, read in reads if read.stage == stage)

        return keys

    def score(self, parameters: Any, inputs: Any, lookups: Any) -> tuple[Array, ...]:
        return tuple(jax.tree.leaves(self._run_trimmed(parameters, inputs, lookups)[0]))

    def _run_trimmed(self, parameters: Any, inputs: Any, lookups: Any) -> tuple[Any, Any]:
        """What is left out is replaced by zeros, which the export then drops as dead code."""

        def filled(given: Mapping[int, Any], shapes: Sequence[Any]) -> list[Any]:
            return [given[i] if i in given else _zeros(shape) for i, shape in enumerate(shapes)]

        shapes = [self._abstract_lookup(index) for index in range(len(self._all_reads))]
        return self._run(
            filled(dict(zip(self._parameters, parameters, strict=True)), self._all_parameters),
            inputs,
            filled(dict(zip(self._reads, lookups, strict=False)), shapes),
        )

    def _run(self, parameters: Any, inputs: Any, lookups: Any) -> tuple[Any, Any]:
        """The outputs, and each layer's IDs. With no lookups, every read is a miss."""

        def one_request(inputs: Any, lookups: Any) -> tuple[Any, Any]:
            others = jax.tree.unflatten(self._parameter_tree, parameters)
            model = nnx.merge(self._graph, self._tables, others, copy=True)
            wrapped = [
                Int64(x) if t.dtype == ID else x for t, x in zip(self._inputs, inputs, strict=True)
            ]
            supplied = lookups and [
                tuple(
                    Lookup(rows, found, Int64(words))
                    for (table, _), (rows, found, words) in zip(
                        self._all_reads, lookups, strict=True
                    )
                    if table == path
                )
                for path in self._specs
            ]
            named = jagged.flattened(jax.tree.unflatten(self._input_tree, wrapped))
            with recording(model, Scope("serve"), supplied or None) as records:
                outputs = self._score_fn(model, named)
            return outputs, [[record.keys for record in made] for made in records]

        return jax.vmap(one_request)(inputs, lookups)

    def _abstract_lookup(self, index: int) -> Any:
        path, keys = self._all_reads[index]
        lookup = jax.eval_shape(lambda: miss(self._specs[path], keys.shape[:-1]))
        return tuple(map(_shape_of, jax.tree.leaves(lookup)))


def _dependencies(
    jaxpr: Any, num_parameters: int, num_inputs: int, num_reads: int
) -> tuple[list[int], dict[int, int]]:
    """The parameters that the outputs need; and the reads that they need, each with its stage."""
    num_outputs = len(jaxpr.outvars) - num_reads
    parameters: set[int] = set()
    stages: dict[int, int] = {}

    def depth(results: range) -> int:
        used = needed_inputs(jaxpr, results)
        parameters.update(index for index in range(num_parameters) if used[index])
        parts = used[num_parameters + num_inputs :]
        reads = {index // len(Lookup._fields) for index, needed in enumerate(parts) if needed}
        for read in reads - stages.keys():
            stages[read] = depth(range(num_outputs + read, num_outputs + read + 1))
        return max((stages[read] + 1 for read in reads), default=0)

    depth(range(num_outputs))
    return sorted(parameters), stages


def _refuse_bare_tables(model: Any) -> None:
    nodes = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, Table | nn.Module))
    if any(isinstance(node, Table | nn.Module) for node in nodes):
        raise TypeError(
            "the model must be an NNX module, or the variables of a Linen one, with each table in"
            " a MemoryLayer or a HashEmbedding of jmemlayer or jmemlayer.linen. `layer.load(table)`"
            " puts a Table into one."
        )


def _describe_inputs(examples: Mapping[str, Any], per_request: Sequence[str]) -> tuple[Tensor, ...]:
    leaves = tensors.named_leaves(examples)
    if isinstance(per_request, str) or not set(per_request) < set(examples):
        raise ValueError(
            f"per_request must list some of the inputs {list(examples)}, and leave at least one for"
            f" the candidates; it is {per_request!r}"
        )
    shared = tensors.named_leaves({name: examples[name] for name in per_request})
    inputs = tuple(tensors.describe(name, x, name in shared) for name, x in leaves.items())
    sizes = {name: len(x) for name, x in leaves.items() if name not in shared}
    if len(set(sizes.values())) > 1:
        raise ValueError(
            f"the inputs have different numbers of candidates: {sizes}. List in per_request= those"
            " that all candidates share, and wrap flat IDs with offsets in serving.Jagged."
        )
    return inputs


def _describe_outputs(outputs: Any) -> tuple[Tensor, ...]:
    named = outputs if isinstance(outputs, Mapping) else {"scores": outputs}
    for name, output in named.items():
        if not isinstance(output, jax.ShapeDtypeStruct):
            raise TypeError("score_fn must return an array, or a dict of arrays")
        if output.shape[1:2] != (_CANDIDATES,):
            raise ValueError(
                f"the output {name!r} must have a row for each candidate, not shape"
                f" {output.shape[1:]}"
            )
    return tuple(Tensor(name, x.dtype.name, x.shape[2:]) for name, x in sorted(named.items()))


def _describe_parameter(path: Any, value: Any) -> Tensor:
    shape = _shape_of(value)
    return Tensor(tensors.name_of(path).removesuffix("/value"), shape.dtype.name, shape.shape)


def _shape_of(array: Any) -> jax.ShapeDtypeStruct:
    kind = jax.typeof(array)
    return jax.ShapeDtypeStruct(kind.shape, kind.dtype)


def _zeros(shapes: Any) -> Any:
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
