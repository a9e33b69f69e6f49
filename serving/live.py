"""A predictor that follows a training run."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from jax.sharding import Mesh

from jmemlayer.deltas.message import Delta
from jmemlayer.kernels import Implementation
from jmemlayer.serving.artifact import Artifact
from jmemlayer.serving.follower import Follower
from jmemlayer.serving.predictor import Predictor


class PredictorReplica:
    """A `Replica` whose `predictor` is patched by deltas, and replaced by snapshots."""

    def __init__(
        self,
        implementation: Implementation = "auto",
        mesh: Mesh | None = None,
        warm_up: bool = True,
    ) -> None:
        self._implementation, self._mesh, self._warm_up = implementation, mesh, warm_up
        self.predictor: Predictor | None = None

    def load(self, snapshot: Artifact) -> None:
        predictor = Predictor(snapshot, self._implementation, self._mesh, self.predictor)
        if self._warm_up:
            predictor.warm_up()
        self.predictor = predictor

    def apply(self, delta: Delta) -> None:
        assert self.predictor is not None
        self.predictor.apply(delta)


class LivePredictor(Follower):
    """Answers from any thread, while its own keeps it up to date. `Predictor.follow` makes one.

    Args:
        run, stream, on_delta: Those of `Follower`.
        timeout: Seconds to wait until it is ready, after which it raises `TimeoutError`. With
            None it returns at once: see `wait_until_ready`.
        implementation, mesh: Those of `Predictor.load`.
        warm_up: Compiles for every size before a snapshot serves, so that no request waits.
    """

    def __init__(
        self,
        run: str | Path,
        *,
        timeout: float | None = 600.0,
        stream: str | Path | None = None,
        on_delta: Callable[[Delta, float], None] | None = None,
        implementation: Implementation = "auto",
        mesh: Mesh | None = None,
        warm_up: bool = True,
    ) -> None:
        self._held = PredictorReplica(implementation, mesh, warm_up)
        super().__init__(run, self._held, stream=stream, on_delta=on_delta)
        self.start()
        if timeout is not None and not self.wait_until_ready(timeout):
            self.close()
            raise TimeoutError(self._not_ready())

    @property
    def predictor(self) -> Predictor:
        """The one that serves now. Take it once a request, so that encoding and model agree."""
        if self._held.predictor is None:
            raise RuntimeError(self._not_ready())
        return self._held.predictor

    def predict(self, inputs: Mapping[str, Any]) -> Any:
        return self.predictor.predict(inputs)

    __call__ = predict

    def __enter__(self) -> LivePredictor:
        return self

    def _not_ready(self) -> str:
        return f"{self.run} is not ready to serve: {self.stats().last_error or 'no snapshot yet'}"
