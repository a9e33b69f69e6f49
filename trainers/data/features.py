"""Chooses a column's kind, bins and list length from a sample of its cells."""

import dataclasses
import re
from collections.abc import Iterable
from typing import cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jmemlayer.serving.encoding import cells
from jmemlayer.serving.encoding.features import MAX_LIST_LENGTH, Feature, Kind, canonical_name
from jmemlayer.trainers.data.sources import Source
from jmemlayer.trainers.errors import InputError

SAMPLE_ROWS = 100_000
BINS = 32
# Every row pays for the longest list, so one that nobody declared is cut short.
INFERRED_LIST_LENGTH = 16
_NAMES_CODES = re.compile(r"(?i:(^|[\s_-])(id|tag|genre|code|category)s?$)|[a-z]I[dD]s?$")
_NAMES_LISTS = re.compile(r"(?i)(^|[\s_-])(ids|tags|genres|codes|categories)$")
_QUANTITY = r"^(-?\p{Sc}\pZ?-?[0-9][0-9.,]*|-?[0-9][0-9.,]*(\pZ?[%\p{Sc}]|\pZ\pL{1,5}))$"
_WHERE = "under [columns] in a --config file"
TELLING_CELLS = 1000
_POWERS = 2.0 ** (np.arange(-20, 81) / 2)
_OPEN_EDGES = tuple(np.concatenate([-_POWERS[::-1], [0], _POWERS]).astype(np.float32).tolist())


def sample_stride(rows: int) -> int:
    return max(1, -(-rows // SAMPLE_ROWS))


def fit_feature(
    name: str,
    sample: cells.Values,
    parts: Iterable[pa.Array],
    source: Source,
    declared: str | None,
) -> tuple[Feature, list[str]]:
    """The feature for a column of `source`, and notes on what of the column goes unused.

    Args:
        name: The column's.
        sample: Evenly spaced cells, which decide the kind and the bins.
        parts: All the cells, which are read only to find the longest list.
        source: If it is followed, a small sample says little of what is to come.
        declared: The kind that the user gave it, if any.
    """
    text = cells.as_feature_text(sample).drop_null()
    numbers, place = cells.as_numbers(text), f"{source.path}: column {name!r}"
    early = source.followed and len(text) < TELLING_CELLS
    codes = _NAMES_CODES.search(name.strip())
    if declared in ("number", "integer") or not (declared or codes):
        _refuse_thousands(name, text, source, f", or set its kind {_WHERE}", bool(declared))
    kind = cast(Kind, declared) if declared else _infer_kind(name, text, numbers, source)
    if early and not declared and kind != "list":
        if _NAMES_LISTS.search(name.strip()):
            kind = "list"
        elif not codes and not (numbers % 1 > 0).any():
            kind = "integer"  # It has a token for the value, and a bin if that is a number.

    if kind == "list":
        distinct = (cells.as_feature_text(part.unique()) for part in parts)
        longest = max(map(_longest_list, distinct), default=1)
        length = min(longest, MAX_LIST_LENGTH if declared else INFERRED_LIST_LENGTH)
        note = f"{place} has lists of up to {longest:,} members. The first {length} are used."
        if not declared:
            note += f' For up to {MAX_LIST_LENGTH}, set it to "list" {_WHERE}.'
        feature = Feature(name, kind, length=max(length, INFERRED_LIST_LENGTH * early))
        return feature, [note] if longest > length else []
    if kind != "category":
        return Feature(name, kind, edges=_OPEN_EDGES if early else _edges(numbers)), []
    if not declared and len(text := text.unique()) > BINS and cells.matches(text, _QUANTITY).all():
        advice = f"If {text[0].as_py()!r} is a quantity, drop its unit."
        return Feature(name, kind), [f"{place} is read as categories. {advice}"]
    return Feature(name, kind), []


def inherit(fitted: Feature, earlier: Iterable[Feature]) -> Feature:
    """An earlier run's feature of the same name, if any, whose tokens must keep their meaning."""
    for old in earlier:
        if canonical_name(old.name) == canonical_name(fitted.name):
            length = max(old.length, fitted.length) if old.kind == "list" else old.length
            return dataclasses.replace(old, name=fitted.name, length=length)
    return fitted


def _longest_list(text: pa.Array) -> int:
    return int(np.bincount(cells.split_lists(text)[1]).max(initial=1))


def _infer_kind(name: str, text: pa.Array, numbers: np.ndarray, source: Source) -> Kind:
    numeric = np.isfinite(numbers)
    mostly_numbers = numeric.sum() > 0.9 * len(text)
    codes = bool(_NAMES_CODES.search(name.strip()))
    if cells.matches(text, rf"{cells.LIST_SEPARATORS}|^\[.*\]$").any():
        only_a_list = (cells.matches(text, cells.LIST_SEPARATORS) & ~numeric).any()
        if codes or only_a_list or not mostly_numbers or not _decimal_commas(name, text, source):
            return "list"
    if codes or not mostly_numbers:
        return "category"
    values = np.unique(numbers[numeric])
    if (values != np.floor(values)).any():
        return "number"
    if len(values) <= BINS:
        return "category"
    # An integer that never repeats has nothing to teach as a code.
    return "integer" if len(values) < 0.9 * numeric.sum() else "number"


def check_numbers(name: str, column: cells.Values, source: Source) -> None:
    """Refuses a column that a model takes as numbers, if its spelling would be misread."""
    text = cells.as_feature_text(column).drop_null().unique()
    _refuse_thousands(name, text, source, advice="")
    if len(text) and cells.matches(text, _QUANTITY).all():
        raise InputError(
            f"{source.path}: column {name!r}: {text[0].as_py()!r} is not a number: drop its unit"
        )


def _refuse_thousands(
    name: str, text: pa.Array, source: Source, advice: str, declared: bool = False
) -> None:
    """Cells such as `999` and `12,345` would pass for decimals, lists or categories."""
    for mark in ",.":
        whole = rf"^-?(0|[1-9][0-9]{{0,2}}([{mark}][0-9]{{3}})*)$"
        if len(text) and cells.matches(text, whole).all():
            marks = pc.count_substring(text, mark).to_numpy()
            is_decimal = declared or (mark == "." and not source.may_have_decimal_commas)
            if marks.max() > (1 if is_decimal else min(marks.min(), 1)):
                raise InputError(
                    f"{source.path}: column {name!r}: {text[int(marks.argmax())].as_py()!r} may"
                    f" have thousands separators: save it without them{advice}"
                )


def _decimal_commas(name: str, text: pa.Array, source: Source) -> bool:
    """Whether cells such as `12,39` are numbers, and not lists of two."""
    comma = cells.flags(pc.match_substring(text, ","))
    if comma.all() or cells.matches(text, r",0[0-9]|,.*\.|\..*,").any():
        return True
    if comma.any() and source.may_have_decimal_commas:
        raise InputError(
            f"{source.path}: column {name!r}: {text[int(comma.argmax())].as_py()!r} may be a "
            f'number or a list: set it to "number" or "list" {_WHERE}'
        )
    return False


def _edges(numbers: np.ndarray) -> tuple[float, ...]:
    values = numbers[np.abs(numbers) <= np.finfo(np.float32).max].astype(np.float32)
    edges = np.unique(values)
    if len(edges) > BINS:
        edges = np.unique(np.quantile(values, np.arange(1, BINS) / BINS, method="lower"))
    return tuple(edges.tolist())
