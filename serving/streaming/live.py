"""A predictor that follows a training run."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from jax.sharding import Mesh

from jmemlayer.deltas.message import Delta
from jmemlayer.kernels import Implementation
from jmemlayer.serving.artifacts.artifact import Artifact
from jmemlayer.serving.artifacts.predictor import BasePredictor
from jmemlayer.serving.artifacts.recommending import Recommendations
from jmemlayer.serving.streaming.follower import Follower
from jmemlayer.storage.paths import Location


class Predictor(BasePredictor):
    """Scores requests with a published model. It needs none of the model's code.

    Get one from `load`, which opens an artifact as it is, or from `follow`, which keeps up with a
    training run. Threads may share it. `publish` and `Streamer` have examples.
    """

    @classmethod
    def follow(
        cls,
        run: str | Location,
        *,
        timeout: float | None = 600.0,
        stream: str | Path | None = None,
        on_delta: Callable[[Delta, float], None] | None = None,
        implementation: Implementation = "auto",
        mesh: Mesh | None = None,
        warm_up: bool = True,
    ) -> LivePredictor:
        """Returns a predictor that keeps up with a training run, once it is ready to serve.

        Args:
            run: A run's folder or URL, which need not exist yet; or one artifact.
            timeout: Seconds to wait until it is ready, after which it raises `TimeoutError`. With
                None it returns at once: see `wait_until_ready`.
            stream: Where the log is, if not where the snapshots say.
            on_delta: Called after each delta is applied, with it and its time to serve in seconds.
            implementation: The kernels of every table: "auto", "numba", "pallas" or "xla".
            mesh: Shards every table over its devices.
            warm_up: Compiles for every size before a snapshot serves, so that no request waits.
        """
        replica = cls.replica(implementation=implementation, mesh=mesh, warm_up=warm_up)
        live = LivePredictor(run, replica, stream=stream, on_delta=on_delta).start()
        if timeout is not None and not live.wait_until_ready(timeout):
            live.close()
            raise TimeoutError(live._not_ready())
        return live

    @classmethod
    def replica(
        cls,
        *,
        implementation: Implementation = "auto",
        mesh: Mesh | None = None,
        warm_up: bool = True,
    ) -> PredictorReplica:
        """Returns a `Replica` that holds a predictor, for a `Follower` that you poll yourself.

        Args:
            implementation: The kernels of every table: "auto", "numba", "pallas" or "xla".
            mesh: Shards every table over its devices.
            warm_up: Compiles for every size before a snapshot serves, so that no request waits.
        """

        def build(snapshot: Artifact, replaces: BasePredictor | None) -> Predictor:
            predictor = cls(snapshot, implementation, mesh, replaces)
            if warm_up:
                predictor.warm_up()
            return predictor

        return PredictorReplica(build)


class PredictorReplica:
    """A `Replica` whose `predictor` is patched by deltas, and replaced by snapshots.

    Args:
        build: Makes a predictor from a snapshot and the predictor that it replaces, if any.
    """

    def __init__(self, build: Callable[[Artifact, BasePredictor | None], BasePredictor]) -> None:
        self._build = build
        self.predictor: BasePredictor | None = None

    def load(self, snapshot: Artifact) -> None:
        self.predictor = self._build(snapshot, self.predictor)

    def apply(self, delta: Delta) -> None:
        assert self.predictor is not None
        self.predictor.apply(delta)


class LivePredictor(Follower):
    """A predictor that a background thread keeps up to date. Get one from `Predictor.follow`.

    Any thread may call it. Close it, or use it in a `with` block, to stop following.
    """

    _replica: PredictorReplica

    @property
    def predictor(self) -> BasePredictor:
        """The `Predictor` that serves now. A new snapshot replaces it.

        If you use its `encoding`, take it once for each request, so that encoding and model agree.
        """
        if self._replica.predictor is None:
            raise RuntimeError(self._not_ready())
        return self._replica.predictor

    def predict(self, inputs: Mapping[str, Any]) -> Any:
        """Scores the candidates in `inputs`, as `Predictor.predict` does."""
        return self.predictor.predict(inputs)

    __call__ = predict

    def recommend(
        self, inputs: Mapping[str, Any], k: int = 10, *, exclude: Any = (), by: str | None = None
    ) -> Recommendations:
        """Finds the best `k` items. It takes the arguments of `Predictor.recommend`."""
        return self.predictor.recommend(inputs, k, exclude=exclude, by=by)

    def _not_ready(self) -> str:
        return f"{self.run} is not ready to serve: {self.stats().last_error or 'no snapshot yet'}"
