"""Estimates the CPU time of a long run from a sample of its turns."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

_SAMPLES = 100


class Meter:
    """Times some turns of a training loop, each with the publishing of what it changed.

    Only a sample is timed, because a timed turn must have the process to itself, while the others
    overlap with requests. A turn in which anything is compiled is left out.

    Args:
        expected: About how many turns there will be.
    """

    def __init__(self, expected: int) -> None:
        self._share, self._random = _SAMPLES / max(expected, 1), np.random.default_rng(0)
        self._turns, self._compiled = 0, False
        self._marks: list[float] = []  # The CPU clock at the start of each part of this turn.
        self._samples: list[np.ndarray] = []

    @property
    def running(self) -> bool:
        return bool(self._marks)

    def picks_turn(self) -> bool:
        """Counts a turn, and says whether to time it."""
        self._turns += 1
        return self._random.random() < self._share

    def start(self) -> None:
        self._marks, self._compiled = [time.process_time()], False

    def split(self) -> None:
        """Ends the turn's training, and begins its publishing."""
        self._marks.append(time.process_time())

    def stop(self) -> None:
        if not self._compiled:
            self._samples.append(np.diff([*self._marks, time.process_time()]))
        self._marks = []

    def seconds(self, turns: int | None = None) -> tuple[float, float]:
        """To train and to publish, for this many turns: by default, for all that were counted."""
        mean = np.mean(self._samples or [np.zeros(2)], axis=0)
        train, publish = (mean * (self._turns if turns is None else turns)).tolist()
        return train, publish

    @contextlib.contextmanager
    def noticing_compilation(self) -> Iterator[None]:
        def notice(event: str, duration_secs: float, **_: Any) -> None:
            self._compiled |= event.startswith("/jax/core/compile/")

        jax.monitoring.register_event_duration_secs_listener(notice)
        try:
            yield
        finally:
            jax.monitoring.unregister_event_duration_listener(notice)
