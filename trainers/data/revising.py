"""Fits a followed column again when its values come, if there were too few at the start."""

import logging
from collections.abc import Iterable, Sequence
from typing import Any

import pyarrow as pa

from jmemlayer.serving.encoding import cells
from jmemlayer.serving.encoding.features import Feature
from jmemlayer.trainers.config import Settings
from jmemlayer.trainers.data.features import TELLING_CELLS, fit_feature
from jmemlayer.trainers.data.sources import Source

_LOG = logging.getLogger("jmemlayer")


class OpenColumns:
    """The columns of one source whose kinds are not settled, with every value that they have had.

    A column is settled once it has `TELLING_CELLS` values, so little is ever held.

    Args:
        stored: What `to_json` returned.
    """

    def __init__(self, stored: Any = None) -> None:
        # By column, each value under its item's key; or in the events, under its position.
        self._values: dict[str, dict[int, str]] = {k: dict(v) for k, v in (stored or {}).items()}
        self._changed: set[str] = set()

    def watch(self, name: str, sample: cells.Values) -> None:
        """Leaves a column open, if the `sample` to which it was fitted is small."""
        if len(cells.as_feature_text(sample).drop_null()) < TELLING_CELLS:
            self._values[name] = {}

    def note(self, columns: Any, keys: Any = None) -> None:
        """Takes the cells of good records, by column. An item's record replaces its last one."""
        for name, values in self._values.items():
            text = cells.as_text(columns[name])
            filled = cells.flags(cells.as_feature_text(text).is_valid())
            if keys is None:
                values.update(enumerate(text.filter(filled).to_pylist(), len(values)))
            else:
                values.update(
                    zip(keys[filled].tolist(), text.filter(filled).to_pylist(), strict=True)
                )
                for key in values.keys() & set(keys[~filled].tolist()):
                    del values[key]
            self._changed |= {name} if filled.any() else set()

    def revise(
        self, features: Sequence[Feature], source: Source, settings: Settings
    ) -> Iterable[tuple[Feature, dict[int, str]]]:
        """The `features` that their new values have changed, each with all its values."""
        changed, self._changed = self._changed, set()
        for old in (feature for feature in features if feature.name in changed):
            values = self._values[old.name]
            if len(values) >= TELLING_CELLS:
                del self._values[old.name]
            text = pa.array(values.values(), pa.string())
            try:
                new, notes = fit_feature(old.name, text, [text], source, settings.kind_of(old.name))
                new.tokenize(text)  # Events that wait for a step must still be readable.
            except ValueError as error:
                self._values.pop(old.name, None)
                _LOG.warning("Column %r stays %s: %s", old.name, old.kind, error)
                continue
            for note in notes if old.name not in self._values else ():
                _LOG.warning("%s", note)
            # Text has the same token as a category and as an integer, so nothing need change.
            same = (old.kind, new.kind) == ("integer", "category") and not old.tokenize(text)[1][
                :, 1
            ].any()
            if new != old and not same:
                yield new, values

    def to_json(self) -> Any:
        return {name: list(values.items()) for name, values in self._values.items()}
