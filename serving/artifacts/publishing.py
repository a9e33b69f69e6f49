"""Converts a trained model into an artifact."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, export

from jmemlayer.jax_internals import program_cache, sources, trace_cache
from jmemlayer.jax_internals.exporting import without_locations
from jmemlayer.layers.table_layer import table_layers
from jmemlayer.serving.artifacts import artifact, jax_versions
from jmemlayer.serving.artifacts.defaults import describe as describe_defaults
from jmemlayer.serving.artifacts.manifest import CANDIDATES, FORMAT, QUERY, VERSION, Manifest
from jmemlayer.serving.artifacts.retrieval import Retrieval, candidate_inputs, stage_query
from jmemlayer.serving.artifacts.scoring import run_stages
from jmemlayer.serving.artifacts.staging import Selection, Stages
from jmemlayer.serving.encoding.features import Encoding
from jmemlayer.storage import folders, paths
from jmemlayer.table.table import Table

_PLATFORMS = ("cpu", "cuda", "tpu")

_PORTABLE_SOURCE = sources.digest(
    f"jmemlayer.{name}" for name in ("table", "kernels", "jax_internals", "serving.artifacts")
)


class NonFiniteError(ValueError):
    """A model holds NaN or an infinity, so it is not published."""


def publish(
    path: str | paths.Location,
    model: Any,
    score_fn: Callable[[Any, Any], Any],
    example_inputs: Mapping[str, Any],
    *,
    per_request: Sequence[str] = (),
    encoding: Encoding | None = None,
    defaults: Mapping[str, Any] | None = None,
    retrieval: Retrieval | None = None,
) -> None:
    """Writes what `score_fn` needs of a Flax model, for `Predictor` to run with no model code.

    Tables become int8 and lose their eviction and optimizer state. Parameters and tables that the
    scores do not depend on, such as the item tower's, are left out. The folder appears atomically.
    Raises `NonFiniteError`, and writes nothing, if a parameter that is kept is NaN or infinite.

    Args:
        path: A folder that is new or empty; or an `s3://` or `gs://` URL.
        model: An NNX module, which is traced in evaluation mode and left as it is; or the variables
            of a Linen one.
        score_fn: `score_fn(model, inputs)` returns an array or a dict of arrays, with a row for
            each candidate. A candidate's row must not depend on the other candidates.
        example_inputs: A dict of arrays and `jml.int64` IDs, with a row for each candidate. Only
            their dtypes and their other axes matter. Flat IDs with offsets go in a `Jagged`.
        per_request: The inputs that have one row, which all the candidates share.
        encoding: How raw columns become these inputs, kept for `Predictor.encoding`. Its
            features are unknown by default.
        defaults: For each input that a request may leave out, one row of it, or a number that
            fills the row. A list of IDs may be short or empty.
        retrieval: Lets the model `recommend`.

    Example:
        >>> import numpy as np
        >>> import jmemlayer as jml
        >>> from jmemlayer import serving
        >>> cache = jml.MemoryLayer(capacity=100, dim=2)
        >>> cache.load(cache.table.write(np.array([7]), np.array([[1.0, 0.0]]))[0])
        >>> def score(cache, inputs):
        ...     return cache.read(inputs["item"]).rows.sum(axis=1)
        >>> serving.publish("model", cache, score, {"item": jml.int64([1, 2])})
        >>> serving.Predictor.load("model").predict({"item": [7, 8]}).round(3).tolist()
        [1.0, 0.0]
    """
    path = paths.locate(path)
    publisher = Publisher(
        model,
        score_fn,
        example_inputs,
        per_request=per_request,
        encoding=encoding,
        defaults=defaults,
        retrieval=retrieval,
    )
    publisher.write(path, publisher.freeze(model))


class Frozen(NamedTuple):
    """What serving needs of a model, in arrays that no later step can donate."""

    parameters: dict[str, Array]
    tables: dict[str, Table]


class Traced(NamedTuple):
    manifest: Manifest
    scoring: Stages
    query: Stages | None
    retrieval: Retrieval | None


class Publisher:
    """Publishes one model again and again as it trains, and traces it only once.

    `freeze` takes a quick copy between steps, and `write` saves it, perhaps on another thread.

    Args:
        model: As for `publish`, like the rest.
        score_fn: Takes the model and its inputs, and returns a row for each candidate.
        example_inputs: Shows the dtypes and shapes of the inputs.
        per_request: The inputs that all of a request's candidates share.
        encoding: How raw columns become these inputs.
        defaults: Values for the inputs that a request may leave out.
        retrieval: Lets the model `recommend`.

    Example:
        >>> import jmemlayer as jml
        >>> from jmemlayer import serving
        >>> cache = jml.MemoryLayer(capacity=100, dim=2)
        >>> def score(cache, inputs):
        ...     return cache.read(inputs["item"]).rows.sum(axis=1)
        >>> publisher = serving.Publisher(cache, score, {"item": jml.int64([1, 2])})
        >>> for step in 1000, 2000:
        ...     publisher.write(f"models/{step}", publisher.freeze(cache))
    """

    def __init__(
        self,
        model: Any,
        score_fn: Callable[[Any, Any], Any],
        example_inputs: Mapping[str, Any],
        *,
        per_request: Sequence[str] = (),
        encoding: Encoding | None = None,
        defaults: Mapping[str, Any] | None = None,
        retrieval: Retrieval | None = None,
    ) -> None:
        def trace() -> tuple[Manifest, Selection, dict[str, bytes]]:
            described = encoding and encoding.to_json()
            scoring = Stages(model, score_fn, example_inputs, per_request, described)
            features = [f.name for f in encoding.features] if encoding else []
            unknown = {name: 0 for name in features if name in example_inputs}
            inputs, selection = scoring.manifest.inputs, scoring.selection
            stored = describe_defaults(inputs, unknown) | describe_defaults(inputs, defaults or {})
            manifest, query = dataclasses.replace(scoring.manifest, defaults=stored), None
            if retrieval:
                request = {name: example_inputs[name] for name in per_request}
                query, manifest = stage_query(retrieval, model, request, manifest)
                selection = selection.joined(query.selection)
            files = export_functions(Traced(manifest, scoring, query, retrieval))
            return manifest, selection, files

        identity = score_fn.identity if isinstance(score_fn, trace_cache.Identified) else None
        specs = [layer.spec for layer in table_layers(model).values()]
        traced = trace_cache.remembered(identity and ("published", identity, specs), trace)
        self.manifest, self._selection, self._files = traced

    def parameters(self, model: Any) -> dict[str, Array]:
        """Returns the dense parameters of `model` that serving needs, by name, without copying."""
        return self._selection.of(model)

    def fits(self, model: Any) -> bool:
        """Returns whether the tables of `model` still have the capacities that were traced."""
        layers, traced = table_layers(model), self.manifest.tables
        return all(layers[path].spec.geometry == spec.geometry for path, spec in traced.items())

    def freeze(self, model: Any) -> Frozen:
        """Copies what `write` needs of `model`. Raises `NonFiniteError` if it is not finite."""
        if not self.fits(model):
            raise ValueError("a table was resized: create a new Publisher")
        layers, tables = table_layers(model), {}
        for path in self.manifest.tables:
            table = layers[path].table
            tables[path] = jax.tree.map(jnp.copy, table) if table.spec.frozen else table.quantize()
        named = self.parameters(model)
        copies, finite = _copied_and_checked(list(named.values()))
        # A row with a NaN gets a NaN scale.
        finite += [_is_finite(table.arrays["scales"]) for table in tables.values()]
        if names := [name for name, ok in zip([*named, *tables], finite, strict=True) if not ok]:
            raise NonFiniteError(
                f"the model was not published, since {names} are not finite. If training diverged,"
                " restore a checkpoint; if an infinity is meant, use a large finite number."
            )
        return Frozen(dict(zip(named, copies, strict=True)), tables)

    def write(
        self, path: str | paths.Location, frozen: Frozen, stream: artifact.Stream | None = None
    ) -> None:
        """Writes an artifact. With several processes, all call it; with one, any thread may.

        Args:
            path: A folder that is new or empty; or an `s3://` or `gs://` URL.
            frozen: What `freeze` returned.
            stream: The artifact's place in a delta log, which only a `Streamer` gives.
        """
        arrays = {artifact.parameter_key(i): x for i, x in enumerate(frozen.parameters.values())}
        blocks: dict[str, int] = {}
        for index, table in enumerate(frozen.tables.values()):
            arrays |= {artifact.table_key(index, k): v for k, v in table.arrays.items()}
            blocks |= {artifact.table_key(index, k): v for k, v in table.spec.block_rows.items()}
        about = self.manifest.to_json() | {"stream": stream and dataclasses.asdict(stream)}
        about["jax"] = jax.__version__
        folders.write(path, FORMAT, VERSION, about, arrays, blocks, self._files)


@jax.jit
def _is_finite(array: Array) -> Array:
    return jnp.isfinite(array).all()


@trace_cache.Program
def _copied_and_checked(arrays: list[Array]) -> tuple[list[Array], list[Array]]:
    return [*map(jnp.copy, arrays)], [*map(_is_finite, arrays)]


def export_functions(traced: Traced) -> dict[str, bytes]:
    """The artifact's serialised functions, by file."""
    manifest = traced.manifest
    stages = _export_stages(traced.scoring, manifest)
    files = {name: jax_versions.serialize(function) for name, function in stages.items()}

    def portable() -> bytes:
        return jax_versions.serialize(_export_portable(stages.values(), traced.scoring, manifest))

    # It takes as long to export as all the rest, and holds only the stages and our own lookups.
    ingredients = repr((_PORTABLE_SOURCE, manifest.to_json())).encode(), *files.values()
    files[artifact.PORTABLE] = (
        program_cache.remembered(ingredients, portable) if _PORTABLE_SOURCE else portable()
    )
    if traced.query and traced.retrieval:
        exported = _export_shortlisting(traced.query, traced.retrieval, manifest)
        files |= {name: jax_versions.serialize(function) for name, function in exported.items()}
    return files


def _export_stages(stages: Stages, manifest: Manifest) -> dict[str, export.Exported]:
    """Each takes all the parameters of `manifest`, and uses its own."""
    own = [manifest.parameters.index(tensor) for tensor in stages.manifest.parameters]

    def exported(function: Callable[..., Any], stage: int) -> export.Exported:
        def staged(parameters: Any, inputs: Any, lookups: Any) -> Any:
            return function(tuple(parameters[index] for index in own), inputs, lookups)

        return _export(
            staged, _abstract_parameters(manifest), *stages.abstract_arguments(stage)[1:]
        )

    last = stages.manifest.num_stages
    keys = {artifact.keys_file(stage): exported(stages.keys(stage), stage) for stage in range(last)}
    return keys | {artifact.SCORE: exported(stages.score, last)}


def _export_shortlisting(
    query: Stages, retrieval: Retrieval, manifest: Manifest
) -> dict[str, export.Exported]:
    (size,), width = export.symbolic_shape("size"), manifest.tables[retrieval.table].num_features
    words = (jax.ShapeDtypeStruct(shape, jnp.uint32) for shape in ((size, 2), (size, width, 2)))
    exported = {QUERY + name: each for name, each in _export_stages(query, manifest).items()}
    return exported | {CANDIDATES: _export(candidate_inputs(retrieval, manifest), *words)}


def _export_portable(
    exported: Iterable[export.Exported], stages: Stages, manifest: Manifest
) -> export.Exported:
    """The whole scoring function, which joins the stages with lookups in plain XLA."""
    pieces = [function.call for function in exported]
    specs = {
        path: dataclasses.replace(spec, implementation="xla", placement=None)
        for path, spec in manifest.tables.items()
    }

    def portable(parameters: Any, tables: Any, inputs: Any) -> tuple[Array, ...]:
        def read(path: str, ids: Any) -> Any:
            return Table(tables[path], specs[path]).read(ids)

        return run_stages(manifest, pieces, read, parameters, inputs)

    tables = {path: spec.abstract_arrays() for path, spec in specs.items()}
    arguments = _abstract_parameters(manifest), tables, stages.abstract_inputs
    return _export(portable, *arguments)


def _abstract_parameters(manifest: Manifest) -> tuple[jax.ShapeDtypeStruct, ...]:
    return tuple(jax.ShapeDtypeStruct(p.shape, jnp.dtype(p.dtype)) for p in manifest.parameters)


def _export(function: Callable[..., Any], *arguments: Any) -> export.Exported:
    # A mesh that the trainer has set would otherwise tie the function to that many devices.
    # Source locations would put the trainer's file paths into the artifact.
    with jax.set_mesh(None), without_locations():
        return export.export(jax.jit(function), platforms=_PLATFORMS)(*arguments)
