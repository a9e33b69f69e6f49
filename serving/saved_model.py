"""Exports an artifact as a SavedModel, through orbax-export."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jmemlayer.serving.artifacts import artifact
from jmemlayer.serving.artifacts.manifest import ID
from jmemlayer.storage import paths

_CANDIDATES = "candidates"


def export_saved_model(path: str | paths.Location, out: str | Path) -> None:
    """Writes a published model as a SavedModel, for TensorFlow Serving.

    Its `serving_default` signature scores one request. It takes all that `Predictor.complete`
    returns, with IDs as `tf.int64`. Tables and parameters become variables.

    Args:
        path: An artifact, or a run for its newest snapshot.
        out: A new or empty local folder. It appears whole, so TensorFlow Serving may watch it.

    Example:
        >>> from jmemlayer.serving.saved_model import export_saved_model
        >>> export_saved_model("run", "models/ranker/1")  # doctest: +SKIP
    """
    out, source = paths.local(out).resolve(), artifact.Artifact(artifact.find(path))
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise FileExistsError(f"{out} already exists")
    try:
        import tensorflow as tf
        from orbax import export
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "a SavedModel needs TensorFlow and orbax-export: pip install 'jmemlayer[savedmodel]'"
        ) from error
    manifest, portable = source.manifest, source.function(artifact.PORTABLE)
    parameters, tables = source.load("xla")
    leaves, tree = jax.tree.flatten((parameters, {name: t.arrays for name, t in tables.items()}))

    def score(leaves: Sequence[jax.Array], inputs: Sequence[jax.Array]) -> dict[str, jax.Array]:
        outputs = portable.call(*jax.tree.unflatten(tree, leaves), tuple(x[None] for x in inputs))
        return {t.name: x[0] for t, x in zip(manifest.outputs, outputs, strict=True)}

    def split_ids(inputs: Mapping[str, Any]) -> list[Any]:
        # JAX would silently cut int64 to 32 bits, so TensorFlow makes the words.
        return [
            tf.bitcast(inputs[t.name], tf.uint32) if t.dtype == ID else inputs[t.name]
            for t in manifest.inputs
        ]

    module = export.JaxModule(
        [np.asarray(leaf) for leaf in leaves],
        score,
        input_polymorphic_shape=[
            "..." if t.per_request else f"{_CANDIDATES}, ..." for t in manifest.inputs
        ],
        jax2tf_kwargs={"native_serialization_platforms": portable.platforms},
    )
    signature = {
        t.name: tf.TensorSpec((1 if t.per_request else None, *t.shape), t.dtype, t.name)
        for t in manifest.inputs
    }
    config = export.ServingConfig("serving_default", [signature], tf_preprocessor=split_ids)
    partial = out.with_name(f".{out.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    try:
        export.ExportManager(module, [config]).save(str(partial))
        partial.rename(out)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
