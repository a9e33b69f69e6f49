"""Decides whether a model's changes may go out to predictors."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import Any

from jmemlayer.storage import processes

# True lets the model out. False holds it back, and so does a sentence that says why.
type Check = Callable[[Any], bool | str]

_LOG = logging.getLogger("jmemlayer")


class HeldBackError(RuntimeError):
    """A snapshot was asked for while the model fails its check, or streaming is paused."""


class Gate:
    """Remembers whether the model passed its last check, and whether streaming is paused."""

    def __init__(self, check: Check | None) -> None:
        self.check, self.paused = check, False
        self.objection: str | None = None  # Why the model failed its last check.

    @property
    def is_open(self) -> bool:
        return not (self.paused or self.objection)

    def state(self, non_finite: Sequence[str] = ()) -> tuple[str, str | None]:
        """Whether it is open, closed or paused, and why. `non_finite` parameters close it too."""
        if self.paused:
            return "paused", "streaming is paused"
        reason = f"the parameters {list(non_finite)} are not finite" if non_finite else None
        reason = reason or self.objection
        return "closed" if reason else "open", reason

    def passes(self, model: Any) -> bool:
        """Runs the check. A model that fails in one process fails in all."""
        if self.check is None:
            return True
        verdict = self.check(model)
        if verdict is None:
            raise TypeError("check must return True, False or a sentence; it returned None")
        reason = verdict if isinstance(verdict, str) else None
        (failed,) = processes.anywhere(reason is not None or not verdict)
        objection = (reason or "the model fails its check") if failed else None
        if objection and not self.objection:
            _LOG.warning("The gate is closed: %s. Predictors keep the last good model.", objection)
        elif self.objection and not objection:
            _LOG.info("The gate is open again.")
        self.objection = objection
        return not failed
