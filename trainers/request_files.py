"""What `score` and `recommend` share: reading requests from a file, and writing safe CSV."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jmemlayer import serving
from jmemlayer.serving.encoding import cells
from jmemlayer.trainers.data.features import check_numbers
from jmemlayer.trainers.data.records import Records, among
from jmemlayer.trainers.data.sources import Source
from jmemlayer.trainers.errors import InputError

# A spreadsheet runs a cell that starts like a formula. A negative integer is harmless.
_FORMULA, _NEGATIVE = r"^[=+@-]", r"^-[0-9]+(\.0*)?$"


def encoding_of(predictor: serving.Predictor, run: object) -> serving.Encoding:
    if predictor.encoding is None:
        raise InputError(f"{run}: was published without an input encoding, so use Predictor")
    return predictor.encoding


def read_requests(
    file: Path, encoding: serving.Encoding, names: Sequence[str]
) -> Iterator[tuple[Records, dict[str, pa.Array]]]:
    """The file's records, each with those of the columns `names` that it has. IDs are required."""
    ids = [name for name in (encoding.user, encoding.item) if name in names]
    source = Source(file, "requests", ids, among(names))
    for records in source.opening():
        columns = {name: records[name] for name in names if source.has(name)}
        for feature in encoding.features:
            if feature.kind in ("number", "integer") and feature.name in columns:
                check_numbers(feature.name, columns[feature.name], source)
        yield records, columns


def write_csv(out: TextIO, header: Sequence[str], blocks: Iterable[Sequence[Any]]) -> None:
    """Each block is a list of columns. A file that cannot be read prints not even the header."""
    writer, pending = csv.writer(out, lineterminator="\n"), [as_inert_text(header)]
    for columns in blocks:
        writer.writerows(pending)
        writer.writerows(zip(*columns, strict=True))
        pending = []
    writer.writerows(pending)


def as_inert_text(values: cells.Values) -> list[str]:
    text = cells.as_text(values)
    formula = cells.matches(text, _FORMULA) & ~cells.matches(text, _NEGATIVE)
    return pc.if_else(formula, pc.binary_join_element_wise("'", text, ""), text).to_pylist()


def score_columns(scores: np.ndarray) -> list[list[str]]:
    return [pa.array(column).cast(pa.string()).to_pylist() for column in scores.T]
