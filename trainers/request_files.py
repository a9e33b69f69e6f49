"""What `score` and `recommend` share: reading requests from a file, and writing safe CSV."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from jmemlayer import serving
from jmemlayer.serving.encoding import cells
from jmemlayer.trainers.data.batching import ahead
from jmemlayer.trainers.data.features import check_numbers
from jmemlayer.trainers.data.numbers import as_requested, refuse_grouped_ids
from jmemlayer.trainers.data.records import Records, among
from jmemlayer.trainers.data.sources import Layout, Source
from jmemlayer.trainers.data.times import ALWAYS, FIRST_DATE, TimeColumn, refuse_day_numbers
from jmemlayer.trainers.errors import InputError, located

# A spreadsheet runs a cell that starts like a formula. A negative integer is harmless.
_FORMULA_STARTS, _NEGATIVE = "=+@-", r"^-[0-9]+(\.0*)?$"
_NEEDS_QUOTES = ',"\n\r'
_UNQUOTED = pyarrow.csv.WriteOptions(include_header=False, quoting_style="none")


def encoding_of(predictor: serving.Predictor, run: object) -> serving.Encoding:
    if predictor.encoding is None:
        raise InputError(f"{run}: was published without an input encoding, so use Predictor")
    return predictor.encoding


def read_requests(
    file: Path, encoding: serving.Encoding, names: Sequence[str], layout: Layout
) -> Iterator[tuple[Records, dict[str, pa.Array]]]:
    """Yields the file's records, each with those of the columns `names` that it has.

    The columns are as `Encoding.encode` takes them. Only those of IDs are required.
    """
    ids = [name for name in (encoding.user, encoding.item) if name in names]
    source = Source(file, "requests", ids, among(names), layout)
    times = TimeColumn(encoding.time, ALWAYS)
    for records in source.opening():
        columns = {name: records[name] for name in names if source.has(name)}
        for name in ids:
            with located(records.file, name, records.first_row):
                refuse_grouped_ids(records[name], records.header.separator)
        for feature in (feature for feature in encoding.features if feature.name in columns):
            if feature.kind in ("number", "integer"):
                check_numbers(feature.name, columns[feature.name], source)
            columns[feature.name] = as_requested(feature, columns[feature.name])
        if encoding.time in columns:
            moments = times.read(records)
            if encoding.default_time is None or encoding.default_time > FIRST_DATE:
                refuse_day_numbers(records.file, encoding.time, moments)
            columns[encoding.time] = pa.array(moments, pa.timestamp("us"), moments == ALWAYS)
        yield records, columns


def write_csv(out: TextIO, header: Sequence[str], blocks: Iterable[Sequence[cells.Values]]) -> None:
    """Writes each block, a list of columns. A file that cannot be read prints not even the header.

    Text is quoted where CSV needs it, and gets a leading `'` where a spreadsheet would run it.
    """
    pending = _as_lines([[name] for name in header])
    for lines in ahead(map(_as_lines, ahead(blocks))):
        out.write(pending + lines)
        pending = ""
    out.write(pending)


def _as_lines(columns: Sequence[cells.Values]) -> str:
    fields, have_quotes = zip(*(_as_field(cells.as_arrow(x)) for x in columns), strict=True)
    if any(have_quotes):  # Arrow's writer quotes all text or none.
        texts = (field.cast(pa.string()) for field in fields)
        quoted = pc.binary_join_element_wise(*texts, ",", null_handling="replace")
        return _joined(quoted, "\n") + "\n"
    table, lines = pa.table(fields, names=[""] * len(fields)), pa.BufferOutputStream()
    pyarrow.csv.write_csv(table, lines, _UNQUOTED)
    return str(lines.getvalue(), "utf-8")


def _as_field(column: pa.Array) -> tuple[pa.Array, bool]:
    """The cells as they are to be written, and whether any is quoted."""
    if pa.types.is_integer(column.type) or pa.types.is_float32(column.type):
        return column, False
    text = cells.as_text(column).fill_null("")
    whole = _joined(text, "")
    starts = [cells.flags(pc.starts_with(text, each)) for each in _FORMULA_STARTS if each in whole]
    if np.any(starts):
        is_formula = np.any(starts, axis=0) & ~cells.matches(text, _NEGATIVE)
        text = pc.if_else(is_formula, pc.binary_join_element_wise("'", text, ""), text)
    if has_quotes := any(each in whole for each in _NEEDS_QUOTES):
        quoted = pc.binary_join_element_wise('"', pc.replace_substring(text, '"', '""'), '"', "")
        text = pc.if_else(cells.matches(text, f"[{_NEEDS_QUOTES}]"), quoted, text)
    return text, has_quotes


def _joined(text: pa.Array, separator: str) -> str:
    return pc.binary_join(pa.ListArray.from_arrays([0, len(text)], text), separator)[0].as_py()
