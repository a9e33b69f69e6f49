"""A predictor that follows a training run."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Generic, Protocol, Self, TypeVar

from jmemlayer.deltas.message import Delta
from jmemlayer.serving.artifacts.artifact import Artifact
from jmemlayer.serving.streaming.follower import Follower


class _Patchable(Protocol):
    def apply(self, delta: Delta) -> None: ...

    def predict(self, inputs: Mapping[str, Any]) -> Any: ...


P = TypeVar("P", bound=_Patchable)


class PredictorReplica(Generic[P]):
    """A `Replica` whose `predictor` is patched by deltas, and replaced by snapshots.

    Args:
        build: Makes a predictor from a snapshot and the predictor that it replaces, if any.
    """

    def __init__(self, build: Callable[[Artifact, P | None], P]) -> None:
        self._build = build
        self.predictor: P | None = None

    def load(self, snapshot: Artifact) -> None:
        self.predictor = self._build(snapshot, self.predictor)

    def apply(self, delta: Delta) -> None:
        assert self.predictor is not None
        self.predictor.apply(delta)


class LivePredictor(Follower, Generic[P]):
    """Answers from any thread, while its own keeps it up to date. See `Predictor.follow`."""

    def __init__(
        self, run: str | Path, replica: PredictorReplica[P], timeout: float | None, **options: Any
    ) -> None:
        super().__init__(run, replica, **options)
        self._held = replica
        self.start()
        if timeout is not None and not self.wait_until_ready(timeout):
            self.close()
            raise TimeoutError(self._not_ready())

    @property
    def predictor(self) -> P:
        """The one that serves now. Take it once a request, so that encoding and model agree."""
        if self._held.predictor is None:
            raise RuntimeError(self._not_ready())
        return self._held.predictor

    def predict(self, inputs: Mapping[str, Any]) -> Any:
        return self.predictor.predict(inputs)

    __call__ = predict

    def __enter__(self) -> Self:
        return self

    def _not_ready(self) -> str:
        return f"{self.run} is not ready to serve: {self.stats().last_error or 'no snapshot yet'}"
