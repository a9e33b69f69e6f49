"""Scores a file of user-item pairs with a published ranker, as CSV."""

import csv
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jmemlayer import serving
from jmemlayer.serving.encoding import cells
from jmemlayer.trainers.data.features import check_numbers
from jmemlayer.trainers.data.records import among
from jmemlayer.trainers.data.sources import Source
from jmemlayer.trainers.errors import InputError, located

# A spreadsheet runs a cell that starts like a formula. A negative integer is harmless.
_FORMULA, _NEGATIVE = r"^[=+@-]", r"^-[0-9]+(\.0*)?$"


def score_pairs(run: Path, pairs: Path, out: TextIO) -> None:
    """Writes a row for each of `pairs`, in order: user, item, found, and a score for each label."""
    csv.writer(out, lineterminator="\n").writerows(_rows(serving.Predictor.load(run), run, pairs))


def _rows(predictor: serving.Predictor, run: Path, pairs: Path) -> Iterator[tuple[str, ...]]:
    encoding = predictor.encoding
    if encoding is None:
        raise InputError(f"{run}: was published without an input encoding, so use Predictor")
    ids = [encoding.user, encoding.item]
    source = Source(pairs, "pairs", ids, among(encoding.columns))
    # The header waits for the first rows, so that a file that cannot be read prints nothing.
    header = [tuple(_as_inert_text([*ids, "found", *encoding.labels]))]
    for records in source.opening():
        columns = {name: records[name] for name in encoding.columns if source.has(name)}
        for feature in encoding.features:
            if feature.kind in ("number", "integer") and feature.name in columns:
                check_numbers(feature.name, columns[feature.name], source)
        with located(records.file, first_row=records.first_row):
            outputs = predictor.predict(encoding.encode(columns))
        yield from header
        header = []
        yield from zip(
            *(_as_inert_text(columns[name]) for name in ids),
            np.where(outputs["found"], "1", "0").tolist(),
            *(pa.array(scores).cast(pa.string()).to_pylist() for scores in outputs["scores"].T),
            strict=True,
        )
    yield from header


def _as_inert_text(values: cells.Values) -> list[str]:
    text = cells.as_text(values)
    formula = cells.matches(text, _FORMULA) & ~cells.matches(text, _NEGATIVE)
    return pc.if_else(formula, pc.binary_join_element_wise("'", text, ""), text).to_pylist()
