"""Labels: a 0/1 column, or one comparison that is parsed and never evaluated as code."""

import dataclasses
import operator
import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jmemlayer.serving.encoding import cells
from jmemlayer.trainers.data.numbers import read_numbers
from jmemlayer.trainers.errors import InputError

_COMPARISONS = {
    "==": operator.eq,
    "!=": operator.ne,
    ">=": operator.ge,
    "<=": operator.le,
    ">": operator.gt,
    "<": operator.lt,
}
_WORDS, _DIGITS = pa.array(["no", "n", "f", "yes", "y", "t"]), pa.array(list("000111"))
_SPEC = re.compile(r"([^=!<>]+)(?:(==|!=|>=|<=|>|<)([^=!<>]+))?")


@dataclasses.dataclass(frozen=True)
class Label:
    """An outcome that the model learns to predict. `parse_labels` makes them."""

    name: str
    column: str
    comparison: str | None = None
    value: float | str = 1.0

    def read(self, column: pa.Array) -> np.ndarray:
        """Returns whether the label holds for each cell of `column`.

        Raises `CellError` for a cell of which that cannot be told.
        """
        if isinstance(self.value, str):
            text = cells.as_text(column)
            cells.refuse(~cells.filled(text), column, "has no value to compare")
            return cells.flags(pc.equal(text, self.value)) == (self.comparison == "==")
        if self.comparison is None and pa.types.is_boolean(column.type) and not column.null_count:
            return column.to_numpy(zero_copy_only=False)
        numbers = _as_numbers(column)
        if self.comparison is None:
            if (bad := (numbers != 0) & (numbers != 1)).any():
                cells.refuse(bad, column, f"is not 0 or 1{self._advice(column, bad.argmax())}")
            return numbers == 1
        cells.refuse(~np.isfinite(numbers), column, "is not a number")
        # A float32 column holds the float32 nearest to 0.1, which is what its owner means by 0.1.
        value = np.float32(self.value) if pa.types.is_float32(column.type) else self.value
        return _COMPARISONS[self.comparison](numbers, value)

    def _advice(self, column: pa.Array, row: np.intp) -> str:
        cell = cells.as_feature_text(column[int(row) :][:1])
        if cell.null_count:
            return ": give every event a label"
        example = f"=={cell[0].as_py()[:60]}" if np.isnan(read_numbers(cell)[0]) else ">=1"
        return f"; for other values use a comparison, as in '{self.column}{example}'"


def _as_numbers(column: pa.Array) -> np.ndarray:
    if pa.types.is_primitive(column.type):
        return cells.as_numbers(column)
    column = column if pa.types.is_string(column.type) else cells.as_text(column)
    distinct = pc.dictionary_encode(column, null_encoding="encode")  # A label has few values.
    words = pc.ascii_lower(cells.as_text(distinct.dictionary))
    digits = _DIGITS.take(pc.index_in(words, _WORDS))
    return read_numbers(pc.coalesce(digits, words))[distinct.indices.to_numpy()]


def parse_labels(specs: Sequence[str]) -> tuple[Label, ...]:
    """Returns the labels that the values of `--label` describe, for `Data.labels`.

    A label is named after its column, or after its whole comparison where several share a column.

    Args:
        specs: Each is a column of 0 and 1, yes and no, or true and false; or one comparison of a
            column with a value.

    Example:
        >>> [label.name for label in parse_labels(["click", "rating>=8", "rating<3"])]
        ['click', 'rating>=8', 'rating<3']
    """
    labels = [_parse(spec) for spec in specs]
    if len({(label.column, label.comparison, label.value) for label in labels}) < len(labels):
        raise InputError(f"a label is given twice among {list(specs)}")
    columns = [label.column for label in labels]
    return tuple(
        dataclasses.replace(label, name=label.column) if columns.count(label.column) == 1 else label
        for label in labels
    )


def _parse(spec: str) -> Label:
    parsed = _SPEC.fullmatch(spec.strip())
    if not parsed:
        raise InputError(
            f"label {spec!r} is not a column or one comparison, such as 'vote==1' or 'rating>=8'"
        )
    column, comparison, operand = parsed.groups()
    column = column.strip()
    if comparison is None:
        return Label(column, column)
    operand = operand.strip().strip("'\"")
    name = f"{column}{comparison}{operand}"
    number = float(read_numbers([operand])[0])
    if np.isfinite(number):
        return Label(name, column, comparison, number)
    if comparison not in ("==", "!="):
        raise InputError(f"label {spec!r}: {comparison} needs a number, not {operand!r}")
    return Label(name, column, comparison, operand)
