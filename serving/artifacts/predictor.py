"""Scores candidates, and recommends, with a published model."""

from __future__ import annotations

import contextlib
import functools
import operator
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, export
from jax.sharding import Mesh

from jmemlayer.deltas.message import Delta
from jmemlayer.deltas.patching import Patcher
from jmemlayer.jax_internals import program_cache
from jmemlayer.kernels import Implementation
from jmemlayer.serving.artifacts import artifact, jax_versions, recommending, tensors
from jmemlayer.serving.artifacts.defaults import Completer
from jmemlayer.serving.artifacts.manifest import CANDIDATES, QUERY, Index, Manifest
from jmemlayer.serving.artifacts.recommending import Recommendations
from jmemlayer.serving.artifacts.scoring import Programs, check_stages, everywhere
from jmemlayer.storage import folders, paths
from jmemlayer.table.table import Table

if TYPE_CHECKING:
    from jmemlayer.serving.encoding.features import Encoding

# Each size of request is compiled separately, so requests are padded to a few, or cut into pieces.
# A larger piece is slower, since the memory for its temporaries is mapped afresh for each call.
PADDED_SIZES = (16, 64, 256, 1024, 4096)


class BasePredictor:
    """All of `serving.Predictor` but following a run: a published model that deltas can patch."""

    programs_type = Programs

    def __init__(
        self,
        source: artifact.Artifact,
        implementation: Implementation = "auto",
        mesh: Mesh | None = None,
        replaces: BasePredictor | None = None,
    ) -> None:
        """Use `load` or `follow`. One that `replaces` another reuses its programs if it can."""
        self.path, self.manifest = source.path, source.manifest
        with folders.reporting_damage(self.path):
            self._completer = Completer(self.manifest)
        self.jagged, self.lists = self._completer.jagged, self._completer.lists
        scoring, shortlisting = _stages_of(source, self.manifest), []
        if self.manifest.index:
            query = _stages_of(source, self.manifest.query, QUERY)
            shortlisting = [*query, source.function(CANDIDATES)]
        # `apply` donates the tables' arrays: other threads use `reading()`, not these.
        self.parameters, self.tables = source.load(implementation, mesh)
        self._parameter_indices = {p.name: i for i, p in enumerate(self.manifest.parameters)}
        self._compiled = self._to_compile(scoring, shortlisting)
        # It is held while a program is started, and the device runs programs in order.
        self._lock: threading.RLock = replaces._lock if replaces else threading.RLock()
        if replaces and replaces._compiled.identity == self._compiled.identity:
            self._compiled = replaces._compiled
        if source.jax_version not in (None, jax.__version__):
            # Only compiling shows whether this jax has every operation that the other one used.
            with jax_versions.naming_both(self.path, source.jax_version):
                self._compiled.scoring.score(PADDED_SIZES[0], False)

    @classmethod
    def load(
        cls,
        path: str | paths.Location,
        *,
        implementation: Implementation = "auto",
        mesh: Mesh | None = None,
    ) -> Self:
        """Opens what `publish` wrote, or the newest snapshot of a training run.

        Args:
            path: The folder or URL of the artifact or the run.
            implementation: The kernels of every table: "auto", "numba", "pallas" or "xla".
            mesh: Shards every table over its devices.

        Raises:
            FormatError: If the artifact is damaged.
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
        """Scores candidates, and returns what the published `score_fn` would, as NumPy arrays.

        Args:
            inputs: The model's inputs by name, with a row for each candidate. A per-request input
                has one row; or a row for each candidate, to score independent pairs. An input that
                has a default may be left out. So may the mask of a list, which may then be short.
        """
        arrays = tensors.conform(self.manifest.inputs, self.complete(inputs))
        count, pairs = self._count(arrays)
        starts = range(0, count, most := PADDED_SIZES[-1])
        calls = [self._prepare(arrays, i, min(count - i, most), pairs) for i in starts]
        results = self._dispatch(calls)
        outputs = {}
        for index, tensor in enumerate(self.manifest.outputs):
            output = outputs[tensor.name] = np.empty((count, *tensor.shape), tensor.dtype)
            for start, result in zip(starts, results, strict=True):
                padded = np.asarray(result[index])
                output[start : start + most] = (padded[:, 0] if pairs else padded[0])[
                    : count - start
                ]
        return outputs if self.manifest.returns_dict else outputs["scores"]

    __call__ = predict

    def recommend(
        self, inputs: Mapping[str, Any], k: int = 10, *, exclude: Any = (), by: str | None = None
    ) -> Recommendations:
        """Finds the best `k` of all cached items for one user.

        A search makes a shortlist, which the whole model then ranks.
        Raises `ValueError` if the model was published without a `Retrieval`.

        Args:
            inputs: The per-request inputs, with one row each.
            k: How many items to return, from 1 to 1,024.
            exclude: Up to 16,384 IDs to leave out, as text or integers.
            by: The label that ranks. By default, the first.
        """
        index, shortlister = self.check_recommends(), self._shortlister()
        size, label = recommending.shortlist_size(k), recommending.label_number(index, by)
        keys, request = recommending.excluded_keys(exclude), self._one_request(inputs)
        query, score = shortlister.query.score(1, False), self._compiled.scoring.score(size, False)
        self._warm_search(size, [recommending.excluded_size(keys)])
        look_up = shortlister.shortlist(size)
        with self._one_state():
            ((vector,),) = self._dispatch([(query, [np.full((1, 1), label, "i4"), *request])])
            matches = self._search(vector, size, keys)
            with self._lock:
                shortlist = look_up(self.tables[index.table], *matches)
            shared, own = iter(request), iter(shortlist.inputs)
            arrays = [next(shared if t.per_request else own) for t in self.manifest.inputs]
            (results,) = self._dispatch([(score, arrays)])
        return recommending.best(self.manifest, shortlist, results, label, k)

    def check_recommends(self) -> Index:
        """Internal: the manifest's index. If it has none, raises a `ValueError` that says why."""
        if self.manifest.index is None:
            raise ValueError(
                f"{self.path} cannot recommend, since it names no query. Publish it with"
                " retrieval=serving.Retrieval(...); or, if an earlier `jmemlayer train` wrote it,"
                " resume that run or go on from it with --from."
            )
        return self.manifest.index

    def complete(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Returns `inputs` under flat names, with lists padded and defaults filled in.

        `predict` does this itself. Call it to make the inputs of an exported SavedModel.

        Args:
            inputs: As for `predict`.
        """
        return self._completer.complete(inputs)

    def apply(self, delta: Delta) -> None:
        """Updates this predictor in place. A request sees all of `delta` or none of it.

        `Predictor.follow` calls it for you. Call it from one thread at a time.

        Args:
            delta: Changes that were captured from the model that was published.

        Raises:
            FormatError: If `delta` is of another model. Nothing is changed.
        """
        patchers, known = self._compiled.patchers, self._parameter_indices
        for name in (delta.tables.keys() - patchers) | (delta.parameters.keys() - known):
            raise folders.FormatError(f"a delta has {name!r}, which this model lacks")
        patches = {path: patchers[path].prepare(rows) for path, rows in delta.tables.items()}
        dense = {}
        for name, value in delta.parameters.items():
            old = self.parameters[known[name]]
            if (value.shape, value.dtype) != (old.shape, old.dtype):
                raise folders.FormatError(f"a delta's {name!r} has another shape or dtype")
            dense[known[name]] = self._compiled.upload(value)
        with self._lock:
            self.tables = self.tables | {
                path: Patcher.apply(self.tables[path], patch) for path, patch in patches.items()
            }
            self.parameters = tuple(dense.get(i, old) for i, old in enumerate(self.parameters))
        # Or a backlog of deltas would queue up ahead of requests.
        jax.block_until_ready([self.tables[path] for path in patches])

    @contextlib.contextmanager
    def reading(self) -> Iterator[tuple[tuple[Array, ...], dict[str, Table]]]:
        """Yields the parameters and the tables, and keeps deltas out until the block ends.

        Requests wait too, so start your read inside the block and use its result outside.
        """
        with self._lock:
            yield self.parameters, self.tables

    def warm_up(self, pairs: bool = False, largest: int = PADDED_SIZES[-1]) -> None:
        """Compiles now for every size of request and of delta, so that none waits later.

        Args:
            pairs: Compiles for requests of independent pairs too.
            largest: The most candidates that a request will have.
        """
        scoring = self._compiled.scoring
        sizes = {size for size in PADDED_SIZES if size <= _padded_size(largest)}
        shapes = {(size, as_pairs) for size in sizes for as_pairs in (False, pairs)}
        tasks: list[Callable[[], Any]] = []
        if shortlister := self._compiled.shortlister:
            tasks.append(functools.partial(shortlister.query.score, 1, False))
            for size in recommending.SHORTLISTS:
                shapes.add((size, False))
                tasks.append(functools.partial(self._warm_search, size))
                tasks.append(functools.partial(shortlister.shortlist, size))
        tasks += [functools.partial(scoring.score, *shape) for shape in shapes]
        tasks += [patcher.compile for patcher in dict.fromkeys(self._compiled.patchers.values())]
        for shape, dtype in {(p.shape, p.dtype) for p in self.manifest.parameters}:
            tasks.append(functools.partial(self._compiled.upload, np.zeros(shape, dtype)))
        # XLA compiles one program while Python traces the next.
        with program_cache.enabled(), ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as pool:
            list(pool.map(operator.call, tasks))

    def _to_compile(
        self, scoring: Sequence[export.Exported], shortlisting: Sequence[export.Exported]
    ) -> _Compiled:
        manifest, state, shortlister = self.manifest, (self.parameters, self.tables), None
        if manifest.index:
            query = self.programs_type(manifest.query, shortlisting[:-1], *state)
            table = self.tables[manifest.index.table]
            shortlister = recommending.Shortlister(manifest, query, shortlisting[-1], table)
        modules = [function.mlir_module_serialized for function in (*scoring, *shortlisting)]
        specs = {path: table.spec for path, table in self.tables.items()}
        patchers = {spec: Patcher(spec) for spec in specs.values()}  # Equal tables share one.
        return _Compiled(
            (manifest, modules, specs),
            self.programs_type(manifest, scoring, *state),
            shortlister,
            {path: patchers[spec] for path, spec in specs.items()},
            # `jax.device_put` takes seven times as long for a small array.
            jax.jit(jnp.copy, out_shardings=everywhere(self.tables.values())),
        )

    def _shortlister(self) -> recommending.Shortlister:
        assert self._compiled.shortlister
        return self._compiled.shortlister

    def _one_request(self, inputs: Mapping[str, Any]) -> list[np.ndarray]:
        """The per-request inputs, as the programs take them."""
        wanted = [tensor for tensor in self.manifest.inputs if tensor.per_request]
        arrays = tensors.conform(wanted, self._completer.complete(inputs, candidates=False))
        for tensor, array in zip(wanted, arrays, strict=True):
            if len(array) != 1:
                raise ValueError(f"the input {tensor.name!r} must have one row, not {len(array)}")
        return [array[None] for array in arrays]

    def _one_state(self) -> contextlib.AbstractContextManager[Any]:
        """No delta comes between the programs that are dispatched within it."""
        return self._lock

    def _warm_search(
        self, size: int, excluded: Sequence[int] = recommending.EXCLUDED_SIZES
    ) -> None:
        for count in excluded:
            self._shortlister().search(size, count)

    def _search(self, query: Array, size: int, exclude: np.ndarray) -> tuple[Any, Any]:
        """The words of the `size` best IDs for a query `[1, 1, dim]`, and which were found."""
        assert self.manifest.index
        search = self._shortlister().search(size, recommending.excluded_size(exclude))
        table = self.tables[self.manifest.index.table]
        return search(table, query, *recommending.padded_exclusions(exclude))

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
        size = _padded_size(count)
        batched = []
        for tensor, array in zip(self.manifest.inputs, arrays, strict=True):
            if len(part := array[start : start + count]) == size:
                array = part
            elif pairs or not tensor.per_request:
                padded = np.zeros((size, *array.shape[1:]), array.dtype)
                padded[:count] = array if len(array) == 1 else part
                array = padded
            batched.append(array[:, None] if pairs else array[None])
        return self._compiled.scoring.score(size, pairs), batched


class _Compiled(NamedTuple):
    """What a predictor hands on to one that replaces it, if the two have the same `identity`."""

    identity: Any
    scoring: Programs
    shortlister: recommending.Shortlister | None
    patchers: dict[str, Patcher]
    upload: Callable[[np.ndarray], Array]  # Puts a new value of a parameter on the devices.


def _padded_size(count: int) -> int:
    return next((size for size in PADDED_SIZES if size >= count), PADDED_SIZES[-1])


def _stages_of(source: artifact.Artifact, manifest: Manifest, prefix: str = "") -> list[Any]:
    names = [*map(artifact.keys_file, range(manifest.num_stages)), artifact.SCORE]
    functions = [source.function(prefix + name) for name in names]
    with folders.reporting_damage(source.path):
        check_stages(manifest, [function.call for function in functions])
    return functions
