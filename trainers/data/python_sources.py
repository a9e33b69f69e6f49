"""Records from a grain dataset or any other iterable, as the batches that files give."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from jmemlayer.serving.encoding import cells
from jmemlayer.trainers.data.batching import BATCH_ROWS
from jmemlayer.trainers.errors import InputError


def elements_of(given: Any) -> Iterator[Any]:
    """A table, or a mapping of columns, is one element."""
    return iter([given] if isinstance(given, Mapping) or _is_table(given) else given)


def is_record(element: Any) -> bool:
    return isinstance(element, Mapping) and any(
        isinstance(value, str | bytes) or not hasattr(value, "__len__") or _is_zero_d(value)
        for value in element.values()
    )


def as_batches(name: Path, elements: Iterable[Any]) -> Iterator[pa.RecordBatch]:
    """An element is a record, a mapping of columns, or an Arrow table. Records are gathered."""
    for records, group in itertools.groupby(elements, is_record):
        if records:
            while rows := list(itertools.islice(group, BATCH_ROWS)):
                keys = dict.fromkeys(key for row in rows for key in row)
                yield _columns(name, {k: [_plain(row.get(k)) for row in rows] for k in keys})
        else:
            for element in group:
                yield from filter(len, _tables(name, element))


def _tables(name: Path, element: Any) -> list[pa.RecordBatch]:
    if isinstance(element, Mapping):
        return [_columns(name, element)]
    if _is_table(element):
        return list(map(_flat, pa.table(element).to_batches(BATCH_ROWS)))
    raise InputError(
        f"{name}: an element must be a dict of values, a dict of columns or an Arrow table, "
        f"not {type(element).__name__}"
    )


def _columns(name: Path, columns: Mapping[Any, Any]) -> pa.RecordBatch:
    arrays = {str(key): cells.as_arrow(_plain(values)) for key, values in columns.items()}
    lengths = {key: len(array) for key, array in arrays.items()}
    if len(set(lengths.values())) > 1:
        raise InputError(f"{name}: the columns of an element differ in length: {lengths}")
    return _flat(pa.record_batch(arrays))


def _flat(columns: pa.RecordBatch) -> pa.RecordBatch:
    """Gives each nested field a column of its own, named as in `user.city`."""
    while len(columns) and any(map(pa.types.is_struct, columns.schema.types)):
        (columns,) = pa.Table.from_batches([columns]).flatten().to_batches()
    return columns


def _plain(value: Any) -> Any:
    """Arrays of other libraries as NumPy's, and one of no dimensions as a scalar."""
    foreign = hasattr(value, "__array__") and not isinstance(value, pa.Array | pa.ChunkedArray)
    return np.asarray(value)[()] if foreign else value


def _is_zero_d(value: Any) -> bool:
    return getattr(value, "ndim", 1) == 0


def _is_table(element: Any) -> bool:
    return hasattr(element, "__arrow_c_stream__")
