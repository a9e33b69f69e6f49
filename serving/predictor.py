"""Scores candidates with a published model."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jmemlayer import storage
from jmemlayer.kernels import Implementation
from jmemlayer.serving import artifact, tensors
from jmemlayer.serving.scoring import run_stages
from jmemlayer.table import Table

if TYPE_CHECKING:
    from jmemlayer.serving.encoding import Encoding

# Each size of request is compiled separately, so requests are padded to a few, or cut up.
PADDED_SIZES = (16, 64, 256, 1024, 4096, 16384)


class Predictor:
    """A published model, with the kernels of this machine. Threads may share it."""

    def __init__(
        self, source: artifact.Artifact, implementation: Implementation, mesh: Mesh | None
    ) -> None:
        self.path, self.manifest = source.path, source.manifest
        names = [*map(artifact.keys_file, range(self.manifest.num_stages)), artifact.SCORE]
        self._functions = [source.function(name).call for name in names]
        self.parameters, self.tables = source.load(implementation, mesh)
        self._score = jax.jit(self._run)

    @classmethod
    def load(
        cls, path: str | Path, *, implementation: Implementation = "auto", mesh: Mesh | None = None
    ) -> Predictor:
        """Opens what `publish` wrote, or the newest snapshot of a training run.

        Args:
            path: Raises `FormatError` if it is damaged.
            implementation, mesh: Those of `Table.create`, for every table.
        """
        return cls(artifact.Artifact(artifact.find(path)), implementation, mesh)

    @functools.cached_property
    def encoding(self) -> Encoding | None:
        """How raw columns become inputs, if the model was published with that."""
        from jmemlayer.serving.encoding import Encoding

        with storage.blaming(self.path):
            return self.manifest.encoding and Encoding.from_json(self.manifest.encoding)

    def predict(self, inputs: Mapping[str, Any]) -> Any:
        """What the published `score_fn` returns for `inputs`, as NumPy arrays.

        Per-request inputs have one row; or a row for each candidate, to score independent pairs.
        """
        arrays = tensors.conform(self.manifest.inputs, inputs)
        count, pairs = self._count(arrays)
        parts = [
            self._predict_part(arrays, start, min(count - start, PADDED_SIZES[-1]), pairs)
            for start in range(0, count, PADDED_SIZES[-1])
        ]
        outputs = {
            name: np.concatenate([np.empty((0, *shape), jnp.dtype(dtype)), *(p[i] for p in parts)])
            for i, (name, dtype, shape, _) in enumerate(self.manifest.outputs)
        }
        return outputs if self.manifest.returns_dict else outputs["scores"]

    __call__ = predict

    def _count(self, arrays: Sequence[np.ndarray]) -> tuple[int, bool]:
        """The number of candidates, and whether each has a request of its own."""
        sizes = [(t, len(array)) for t, array in zip(self.manifest.inputs, arrays, strict=True)]
        first, count = next((tensor, size) for tensor, size in sizes if not tensor.per_request)
        for tensor, size in sizes:
            if size != count and not (tensor.per_request and size == 1):
                raise ValueError(
                    f"the input {tensor.name!r} has {size} rows, but {first.name!r} has {count}"
                )
        return count, any(tensor.per_request and size > 1 for tensor, size in sizes)

    def _predict_part(
        self, arrays: Sequence[np.ndarray], start: int, count: int, pairs: bool
    ) -> list[np.ndarray]:
        size = next(size for size in PADDED_SIZES if size >= count)
        batched = []
        for tensor, array in zip(self.manifest.inputs, arrays, strict=True):
            if pairs or not tensor.per_request:
                padded = np.zeros((size, *array.shape[1:]), array.dtype)
                padded[:count] = array if len(array) == 1 else array[start : start + count]
                array = padded
            batched.append(array[:, None] if pairs else array[None])
        outputs = map(np.asarray, self._score(self.parameters, self.tables, batched))
        return [(output[:, 0] if pairs else output[0])[:count] for output in outputs]

    def _run(
        self, parameters: Sequence[Array], tables: dict[str, Table], inputs: Sequence[Array]
    ) -> tuple[Array, ...]:
        def read(path: str, ids: Any) -> Any:
            return tables[path].read(ids)

        return run_stages(self.manifest, self._functions, read, parameters, inputs)
