"""The deltas of a replay's trainer, cut when they are asked for."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from jmemlayer import deltas, serving
from jmemlayer.trainers.online.steps import Trainer


class Stream:
    """Follows a trainer from before its first step, as a `Streamer` would but with no thread."""

    def __init__(self, trainer: Trainer) -> None:
        model, harness, encoding = trainer.model, trainer.harness, trainer.harness.schema.encoding
        self._publisher = serving.Publisher(
            model,
            harness.published,
            encoding.example(),
            per_request=encoding.per_request,
            retrieval=harness.retrieval,
        )
        trainer.streamed = tuple(self._publisher.manifest.tables)
        self._trainer, self._capture = trainer, deltas.Capture(model, trainer.streamed)
        self.subscribers: list[Callable[[deltas.Delta], None]] = []
        self._changed = False

    def snapshot(self, folder: Path) -> None:
        """Publishes the model as it is now."""
        self._publisher.write(folder, self._publisher.freeze(self._trainer.model))

    def add(self, changes: list[Any]) -> None:
        self._capture.add(changes)
        self._changed |= bool(changes)

    def send(self) -> None:
        """Hands the subscribers all that has changed."""
        self.deliver(self.cut())

    def cut(self) -> list[deltas.Delta]:
        self.add(self._trainer.take_changes())  # An offline loop hands them over a step late.
        if not self._changed:
            return []
        model, self._changed = self._trainer.model, False
        self._capture.observe(model, self._publisher.parameters(model))
        cut = self._capture.cut()
        if self._capture.broken:
            raise RuntimeError(f"the replay lost track of the model: {self._capture.broken}")
        return cut

    def deliver(self, cut: Sequence[deltas.Delta]) -> None:
        for subscriber in self.subscribers:
            for delta in cut:
                subscriber(delta)
