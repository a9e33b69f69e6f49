"""Converts a trained model into an artifact."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, export

from jmemlayer.jax_internals.exporting import without_locations
from jmemlayer.layers.table_layer import table_layers
from jmemlayer.serving.artifacts import artifact, jax_versions
from jmemlayer.serving.artifacts.scoring import run_stages
from jmemlayer.serving.artifacts.staging import Stages
from jmemlayer.serving.encoding.features import Encoding
from jmemlayer.storage import folders, paths
from jmemlayer.table.table import Table

_PLATFORMS = ("cpu", "cuda", "tpu")


class NonFiniteError(ValueError):
    """A model holds NaN or an infinity, so it is not published."""


def publish(
    path: str | Path,
    model: Any,
    score_fn: Callable[[Any, Any], Any],
    example_inputs: Mapping[str, Any],
    *,
    per_request: Sequence[str] = (),
    encoding: Encoding | None = None,
) -> None:
    """Writes what `score_fn` needs of a Flax model, for `Predictor` to run with no model code.

    Tables become int8 and lose their eviction and optimizer state. Parameters and tables that the
    scores do not depend on, such as the item tower's, are left out. The folder appears atomically.
    Raises `NonFiniteError`, and writes nothing, if a parameter that is kept is NaN or infinite.

    Args:
        path: A folder that is new or empty.
        model: An NNX module, which is traced in evaluation mode and left as it is; or the variables
            of a Linen one.
        score_fn: `score_fn(model, inputs)` returns an array or a dict of arrays, with a row for
            each candidate. A candidate's row must not depend on the other candidates.
        example_inputs: A dict of arrays and `jml.int64` IDs, with a row for each candidate. Only
            their dtypes and their other axes matter. Flat IDs with offsets go in a `Jagged`.
        per_request: The inputs that have one row, which all the candidates share.
        encoding: How raw columns become these inputs, kept for `Predictor.encoding`.
    """
    path = paths.local(path)
    publisher = Publisher(
        model, score_fn, example_inputs, per_request=per_request, encoding=encoding
    )
    publisher.write(path, publisher.freeze(model))


class Frozen(NamedTuple):
    """What serving needs of a model, in arrays that no later step can donate."""

    parameters: dict[str, Array]
    tables: dict[str, Table]


class Publisher:
    """`publish` for many states of one model, which is traced and exported only once."""

    def __init__(
        self,
        model: Any,
        score_fn: Callable[[Any, Any], Any],
        example_inputs: Mapping[str, Any],
        *,
        per_request: Sequence[str] = (),
        encoding: Encoding | None = None,
    ) -> None:
        described = encoding and encoding.to_json()
        self._stages = Stages(model, score_fn, example_inputs, per_request, described)
        self.manifest, self._files = self._stages.manifest, export_functions(self._stages)

    def parameters(self, model: Any) -> dict[str, Array]:
        """The dense parameters that the scores depend on, by name. They are not copies."""
        return self._stages.parameters_of(model)

    def fits(self, model: Any) -> bool:
        """Whether the tables of `model` still have the capacities that were traced."""
        layers, traced = table_layers(model), self.manifest.tables
        return all(layers[path].spec.geometry == spec.geometry for path, spec in traced.items())

    def freeze(self, model: Any) -> Frozen:
        """Copies what `write` needs. Raises `NonFiniteError` if any of it is not finite."""
        if not self.fits(model):
            raise ValueError("a table was resized: create a new Publisher")
        layers, tables = table_layers(model), {}
        for path in self.manifest.tables:
            table = layers[path].table
            tables[path] = jax.tree.map(jnp.copy, table) if table.spec.frozen else table.quantize()
        parameters = {name: jnp.copy(x) for name, x in self.parameters(model).items()}
        # A row with a NaN gets a NaN scale.
        checked = [*parameters.items(), *((p, t.arrays["scales"]) for p, t in tables.items())]
        finite = [(name, jnp.isfinite(array).all()) for name, array in checked]
        if names := [name for name, is_finite in finite if not is_finite]:
            raise NonFiniteError(
                f"the model was not published, since {names} are not finite. If training diverged,"
                " restore a checkpoint; if an infinity is meant, use a large finite number."
            )
        return Frozen(parameters, tables)

    def write(
        self, path: str | Path, frozen: Frozen, stream: artifact.Stream | None = None
    ) -> None:
        """With several processes it is a collective; with one, it suits any thread."""
        arrays = {artifact.parameter_key(i): x for i, x in enumerate(frozen.parameters.values())}
        blocks: dict[str, int] = {}
        for index, table in enumerate(frozen.tables.values()):
            arrays |= {artifact.table_key(index, k): v for k, v in table.arrays.items()}
            blocks |= {artifact.table_key(index, k): v for k, v in table.spec.block_rows.items()}
        about = self.manifest.to_json() | {"stream": stream and dataclasses.asdict(stream)}
        about["jax"] = jax.__version__
        folders.write(path, artifact.FORMAT, artifact.VERSION, about, arrays, blocks, self._files)


def export_functions(stages: Stages) -> dict[str, bytes]:
    """The serialised stages, and the portable whole that joins them with lookups in plain XLA."""
    manifest, last = stages.manifest, stages.manifest.num_stages
    exported = {
        artifact.keys_file(stage): _export(stages.keys(stage), *stages.abstract_arguments(stage))
        for stage in range(last)
    }
    exported[artifact.SCORE] = _export(stages.score, *stages.abstract_arguments(last))
    pieces = [function.call for function in exported.values()]
    specs = {
        path: dataclasses.replace(spec, implementation="xla", placement=None)
        for path, spec in manifest.tables.items()
    }

    def portable(parameters: Any, tables: Any, inputs: Any) -> tuple[Array, ...]:
        def read(path: str, ids: Any) -> Any:
            return Table(tables[path], specs[path]).read(ids)

        return run_stages(manifest, pieces, read, parameters, inputs)

    tables = {path: spec.abstract_arrays() for path, spec in specs.items()}
    parameters, inputs, _ = stages.abstract_arguments(0)
    exported[artifact.PORTABLE] = _export(portable, parameters, tables, inputs)
    return {name: jax_versions.serialize(function) for name, function in exported.items()}


def _export(function: Callable[..., Any], *arguments: Any) -> export.Exported:
    # A mesh that the trainer has set would otherwise tie the function to that many devices.
    # Source locations would put the trainer's file paths into the artifact.
    with jax.set_mesh(None), without_locations():
        return export.export(jax.jit(function), platforms=_PLATFORMS)(*arguments)
