"""Chooses the item columns that are kept in users' histories, to be crossed with a candidate's."""

import dataclasses
import re

from jmemlayer.trainers.config import Settings
from jmemlayer.trainers.data.schema import Schema

_MOST = 2  # Each one adds 8 bytes to every entry of every user's history.
_NAMES_AN_AUTHOR = re.compile(
    r"(?i)author|creator|artist|seller|shop|brand|channel|publisher|owner|uploader|source"
)


def with_history(schema: Schema, settings: Settings, earlier: Schema | None) -> Schema:
    """A run that goes on from an `earlier` one keeps its columns, since it keeps its histories."""
    if earlier:
        history = settings.history if earlier.history else 0
        return dataclasses.replace(schema, history=history, crossed=earlier.crossed)
    crossed = _crossed_columns(schema) if settings.history else ()
    return dataclasses.replace(schema, history=settings.history, crossed=crossed)


def _crossed_columns(schema: Schema) -> tuple[str, ...]:
    """Those that are named like an author, then the always-on ones; failing both, the first."""
    always_on = schema.encoding.always_on
    names = [
        feature.name
        for feature in dict.fromkeys((*always_on, *schema.item_features))
        if feature.kind in ("category", "integer", "list")
    ]
    authors = [name for name in names if _NAMES_AN_AUTHOR.search(name)]
    served = [feature.name for feature in always_on if feature.name in names]
    return tuple(dict.fromkeys(authors + served or names))[:_MOST]
