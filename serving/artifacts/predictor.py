"""Scores candidates with a published model."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, export
from jax.sharding import Mesh

from jmemlayer.deltas.message import Delta
from jmemlayer.deltas.patching import Patcher
from jmemlayer.kernels import Implementation
from jmemlayer.serving.artifacts import artifact, jagged, jax_versions, padding, tensors
from jmemlayer.serving.artifacts.scoring import check_stages, run_stages
from jmemlayer.storage import folders
from jmemlayer.table.table import Table

if TYPE_CHECKING:
    from jmemlayer.serving.encoding.features import Encoding

# Each size of request is compiled separately, so requests are padded to a few, or cut up.
PADDED_SIZES = (16, 64, 256, 1024, 4096, 16384)


class BasePredictor:
    """All of `serving.Predictor` but following a run: a published model that deltas can patch."""

    def __init__(
        self,
        source: artifact.Artifact,
        implementation: Implementation = "auto",
        mesh: Mesh | None = None,
        replaces: BasePredictor | None = None,
    ) -> None:
        """A predictor that `replaces` another on the same devices reuses its programs if it can."""
        self.path, self.manifest = source.path, source.manifest
        self.jagged = jagged.groups(self.manifest.inputs)
        others = [t for t in self.manifest.inputs if t.name.rpartition("/")[0] not in self.jagged]
        self.lists = padding.find_lists(others)
        names = [*map(artifact.keys_file, range(self.manifest.num_stages)), artifact.SCORE]
        functions = [source.function(name) for name in names]
        with folders.reporting_damage(self.path):
            check_stages(self.manifest, [function.call for function in functions])
        # `apply` donates the tables' arrays: other threads use `reading()`, not these.
        self.parameters, self.tables = source.load(implementation, mesh)
        self._programs = self._make_programs(functions)
        # Held only to dispatch: the device runs what was dispatched in order.
        self._lock: threading.Lock = replaces._lock if replaces else threading.Lock()
        if replaces and replaces._programs.identity == self._programs.identity:
            self._programs = replaces._programs
        if source.jax_version not in (None, jax.__version__):
            # Only compiling shows whether this jax has every operation that the other one used.
            with jax_versions.naming_both(self.path, source.jax_version):
                self._programs.score(PADDED_SIZES[0], False)

    @classmethod
    def load(
        cls, path: str | Path, *, implementation: Implementation = "auto", mesh: Mesh | None = None
    ) -> Self:
        """Opens what `publish` wrote, or the newest snapshot of a training run.

        Args:
            path: Raises `FormatError` if it is damaged.
            implementation: The kernels of every table: "auto", "numba", "pallas" or "xla".
            mesh: Shards every table over its devices.
        """
        return cls(artifact.Artifact(artifact.find(path)), implementation, mesh)

    @functools.cached_property
    def encoding(self) -> Encoding | None:
        """How raw columns become inputs, if the model was published with that."""
        from jmemlayer.serving.encoding.features import Encoding

        with folders.reporting_damage(self.path):
            stored = self.manifest.encoding
            return None if stored is None else Encoding.from_json(stored)

    def predict(self, inputs: Mapping[str, Any]) -> Any:
        """What the published `score_fn` returns for `inputs`, as NumPy arrays.

        Per-request inputs have one row; or a row for each candidate, to score independent pairs.
        An ID list that was published with a mask may be short, and the mask may be left out.
        """
        if self.jagged:
            inputs = jagged.padded(self.jagged, tensors.named_leaves(inputs))
        if self.lists:
            inputs = padding.pad(self.lists, tensors.named_leaves(inputs))
        arrays = tensors.conform(self.manifest.inputs, inputs)
        count, pairs = self._count(arrays)
        starts = range(0, count, PADDED_SIZES[-1])
        calls = [self._prepare(arrays, i, min(count - i, PADDED_SIZES[-1]), pairs) for i in starts]
        results = self._dispatch(calls)
        outputs = {}
        for index, tensor in enumerate(self.manifest.outputs):
            parts = [np.empty((0, *tensor.shape), jnp.dtype(tensor.dtype))]
            for start, result in zip(starts, results, strict=True):
                padded = np.asarray(result[index])
                parts.append((padded[:, 0] if pairs else padded[0])[: count - start])
            outputs[tensor.name] = np.concatenate(parts)
        return outputs if self.manifest.returns_dict else outputs["scores"]

    __call__ = predict

    def apply(self, delta: Delta) -> None:
        """Patches this predictor in place. A request sees all of `delta` or none of it.

        One thread at a time calls it. Raises `FormatError`, with nothing changed, if `delta` is
        not of this model.
        """
        patchers, known = self._programs.patchers, self._programs.parameter_indices
        for name in (delta.tables.keys() - patchers) | (delta.parameters.keys() - known):
            raise folders.FormatError(f"a delta has {name!r}, which this model lacks")
        patches = {path: patchers[path].prepare(rows) for path, rows in delta.tables.items()}
        dense = {}
        for name, value in delta.parameters.items():
            old = self.parameters[known[name]]
            if (value.shape, value.dtype) != (old.shape, old.dtype):
                raise folders.FormatError(f"a delta's {name!r} has another shape or dtype")
            dense[known[name]] = jax.device_put(value, old.sharding)
        with self._lock:
            self.tables = self.tables | {
                path: Patcher.apply(self.tables[path], patch) for path, patch in patches.items()
            }
            self.parameters = tuple(dense.get(i, old) for i, old in enumerate(self.parameters))
        # Or a backlog of deltas would queue up ahead of requests.
        jax.block_until_ready([self.tables[path] for path in patches])

    @contextlib.contextmanager
    def reading(self) -> Iterator[tuple[tuple[Array, ...], dict[str, Table]]]:
        """The parameters and tables, between deltas. Requests wait: dispatch a read, and leave."""
        with self._lock:
            yield self.parameters, self.tables

    def warm_up(self, pairs: bool = False) -> None:
        """Compiles for every size of request and of delta; with `pairs`, for those requests too."""
        for size in PADDED_SIZES:
            for as_pairs in {False, pairs}:
                self._programs.score(size, as_pairs)
        for patcher in self._programs.patchers.values():
            patcher.compile()

    def _make_programs(self, functions: Sequence[export.Exported]) -> Programs:
        return Programs(self.manifest, functions, self.parameters, self.tables)

    def _dispatch(self, calls: Sequence[tuple[Any, list[np.ndarray]]]) -> list[Sequence[Array]]:
        """The outputs of each pair of what `Programs.score` returned, and its inputs."""
        with self._lock:
            return [score(self.parameters, self.tables, batched) for score, batched in calls]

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

    def _prepare(
        self, arrays: Sequence[np.ndarray], start: int, count: int, pairs: bool
    ) -> tuple[Any, list[np.ndarray]]:
        size = next(size for size in PADDED_SIZES if size >= count)
        batched = []
        for tensor, array in zip(self.manifest.inputs, arrays, strict=True):
            if pairs or not tensor.per_request:
                padded = np.zeros((size, *array.shape[1:]), array.dtype)
                padded[:count] = array if len(array) == 1 else array[start : start + count]
                array = padded
            batched.append(array[:, None] if pairs else array[None])
        return self._programs.score(size, pairs), batched


class Programs:
    """What is compiled for one model: ahead of time, so that no lock is held meanwhile."""

    def __init__(
        self,
        manifest: artifact.Manifest,
        functions: Sequence[export.Exported],
        parameters: Sequence[Array],
        tables: dict[str, Table],
    ) -> None:
        self._manifest, self._functions = manifest, [function.call for function in functions]
        self._state = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding),
            (parameters, tables),
        )
        self._scores: dict[tuple[int, bool], Any] = {}
        self.patchers = {path: Patcher(table.spec) for path, table in tables.items()}
        self.parameter_indices = {p.name: index for index, p in enumerate(manifest.parameters)}
        modules = [function.mlir_module_serialized for function in functions]
        self.identity = manifest, modules, [table.spec for table in tables.values()]

    def score(self, size: int, pairs: bool) -> Any:
        if (size, pairs) not in self._scores:
            inputs = [
                tensors.abstract(t, *((size, 1) if pairs else (1, 1 if t.per_request else size)))
                for t in self._manifest.inputs
            ]
            self._scores[size, pairs] = self._compile(inputs)
        return self._scores[size, pairs]

    def _compile(self, inputs: Sequence[jax.ShapeDtypeStruct]) -> Any:
        return jax.jit(self._run).lower(*self._state, inputs).compile()

    def _run(
        self, parameters: Sequence[Array], tables: dict[str, Table], inputs: Sequence[Array]
    ) -> tuple[Array, ...]:
        def read(path: str, ids: Any) -> Any:
            return tables[path].read(ids)

        return run_stages(self._manifest, self._functions, read, parameters, inputs)
