"""Labels: a 0/1 column, or one comparison that is parsed and never evaluated as code."""

import dataclasses
import operator
import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jmemlayer.serving.encoding import cells
from jmemlayer.trainers.errors import InputError

_COMPARISONS = {
    "==": operator.eq,
    "!=": operator.ne,
    ">=": operator.ge,
    "<=": operator.le,
    ">": operator.gt,
    "<": operator.lt,
}
_SPEC = re.compile(r"([^=!<>]+)(?:(==|!=|>=|<=|>|<)([^=!<>]+))?")


@dataclasses.dataclass(frozen=True)
class Label:
    name: str
    column: str
    comparison: str | None = None
    value: float | str = 1.0

    def read(self, column: pa.Array) -> np.ndarray:
        """Whether the label holds for each cell. Raises `CellError` where it cannot be told."""
        if isinstance(self.value, str):
            text = cells.as_text(column)
            cells.refuse(~cells.filled(text), column, "has no value to compare")
            return cells.flags(pc.equal(text, self.value)) == (self.comparison == "==")
        numbers = cells.as_numbers(column)
        if self.comparison is None:
            advice = f"is not 0 or 1; for other values use a comparison, as in '{self.column}>=1'"
            cells.refuse((numbers != 0) & (numbers != 1), column, advice)
            return numbers == 1
        cells.refuse(~np.isfinite(numbers), column, "is not a number")
        # A float32 column holds the float32 nearest to 0.1, which is what its owner means by 0.1.
        value = np.float32(self.value) if pa.types.is_float32(column.type) else self.value
        return _COMPARISONS[self.comparison](numbers, value)


def parse_labels(specs: Sequence[str]) -> tuple[Label, ...]:
    """Labels are named after their column, or in full where several share one."""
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
    number = float(cells.as_numbers([operand])[0])
    if np.isfinite(number):
        return Label(name, column, comparison, number)
    if comparison not in ("==", "!="):
        raise InputError(f"label {spec!r}: {comparison} needs a number, not {operand!r}")
    return Label(name, column, comparison, operand)
