"""Fits a `Feature` to a column: its kind, and then its bins, its length or its scale."""

import dataclasses
from collections.abc import Iterable
from typing import cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jmemlayer.serving.encoding import cells, vectors, words
from jmemlayer.serving.encoding.features import MAX_LIST_LENGTH, Feature, Kind, canonical_name
from jmemlayer.trainers.data import kinds
from jmemlayer.trainers.data.numbers import read_numbers
from jmemlayer.trainers.data.records import Records
from jmemlayer.trainers.data.sources import Source
from jmemlayer.trainers.errors import InputError

SAMPLE_ROWS = 100_000
BINS = 32
TELLING_CELLS = 1000  # The cells needed to decide a followed column's kind for good.
TELLING_VECTORS = 32  # The mean of fewer than these is too noisy to subtract.
MAX_WORDS = 128
_MIN_WORDS, _EARLY_WORDS, _EARLY_MEMBERS = 8, 32, 16
_ALWAYS_WHOLE = 64  # No list this short is taken for an outlier.
_TELLING_LISTS = 100  # With fewer lists than these, none is taken for an outlier.
_FITTED_ELEMENTS = 2**21  # Of the vectors that a mean is taken from.
_QUANTITY = r"^(-?\p{Sc}\pZ?-?[0-9][0-9.,]*|-?[0-9][0-9.,]*(\pZ?[%\p{Sc}]|\pZ\pL{1,5}))$"
_WHERE = "under [columns] in a --config file"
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
        parts: All the cells, which are read only to find how long its lists are.
        source: If it is followed, a small sample says little of what is to come.
        declared: The kind that the user gave it, if any.
    """
    column, place = cells.as_arrow(sample), f"{source.path}: column {name!r}"
    if declared in (None, "vector"):
        if length := kinds.vector_length(name, column, bool(declared)):
            return _fit_vector(name, column, length, place)
        if declared and not source.followed:
            raise InputError(f"{place} is set to be a vector {_WHERE}, and is empty")
        declared = None  # It is fitted again when its first vector comes.
    text = cells.as_feature_text(column).drop_null()
    early = source.followed and len(text) < TELLING_CELLS
    if declared == "text" or (not declared and kinds.is_text(name, text)):
        return _fit_text(name, text, early), []

    spaced = declared in (None, "list", "ids") and kinds.is_spaced_list(text)
    numbers, is_id = read_numbers(text), declared in ("id", "ids")
    if declared:
        kind = cast(Kind, {"id": "category", "ids": "list"}.get(declared, declared))
    else:
        kind = "list" if spaced else _infer_kind(name, text, numbers, source, early)
    if declared in ("number", "integer"):
        _refuse_thousands(name, text, source, f", or set its kind {_WHERE}", declared=True)
    some = kinds.spread(text, TELLING_CELLS * 10)
    values = cells.split_lists(some, spaced)[0] if kind == "list" else text
    fold_case = not is_id and kinds.ignores_case(name, values, kind == "list")
    feature = Feature(name, kind, fold_case=bool(fold_case), split_at_spaces=bool(spaced))

    if kind == "list":
        return _fit_list(feature, some, parts, early, bool(declared), place)
    if kind != "category":
        return dataclasses.replace(feature, edges=_OPEN_EDGES if early else _edges(numbers)), []
    if not declared and len(text := text.unique()) > BINS and cells.matches(text, _QUANTITY).all():
        advice = f"If {text[0].as_py()!r} is a quantity, drop its unit."
        return feature, [f"{place} is read as categories. {advice}"]
    return feature, []


def inherit(fitted: Feature, earlier: Iterable[Feature]) -> Feature:
    """An earlier run's feature of the same name, if any, whose tokens must keep their meaning."""
    for old in earlier:
        if canonical_name(old.name) == canonical_name(fitted.name):
            # Version 1 cut lists at these lengths, and its unfinished runs must resume unchanged.
            was_cut = old.rules == 1 and old.length in (16, 256)
            grows = old.kind == fitted.kind == "list" and not was_cut
            length = max(old.length, fitted.length) if grows else old.length
            return dataclasses.replace(old, name=fitted.name, length=length)
    return fitted


def count_lengths(feature: Feature, column: cells.Values) -> np.ndarray:
    """How many of a list column's cells have each length. The last entry counts all too long."""
    rows = cells.split_lists(cells.as_feature_text(column), feature.split_at_spaces)[1]
    lengths = np.minimum(np.bincount(rows), MAX_LIST_LENGTH + 1)
    return np.bincount(lengths[lengths > 0], minlength=MAX_LIST_LENGTH + 2)


def list_length(counts: np.ndarray, keep_outliers: bool) -> int:
    """The room for a list, from the `counts` of its lengths.

    Every row is padded to it, so it leaves out outliers: the longest list, or the longest one in a
    thousand, if they are several times as long as all the others.
    """
    lengths = np.flatnonzero(counts)
    if not keep_outliers:
        total = counts.sum()
        usual = int(np.searchsorted(np.cumsum(counts), total - max(1, total // 1000)))
        if len(kept := lengths[lengths <= max(4 * usual, _ALWAYS_WHOLE)]) < len(lengths):
            lengths = np.append(kept, _EARLY_MEMBERS)
    return min(int(lengths.max(initial=1)), MAX_LIST_LENGTH)


def refuse_wide_vectors(records: Records, names: Iterable[str]) -> None:
    """Looks at a source's first records, so that the rest need not be read before it is refused."""
    for name in names:
        length = kinds.vector_length(name, records[name][:8])
        _check_width(length, f"{records.file}: column {name!r}")


def _check_width(length: int, place: str) -> None:
    if length > vectors.MAX_VECTOR_LENGTH:
        raise InputError(
            f"{place} has vectors of {length:,} numbers, and the limit is"
            f" {vectors.MAX_VECTOR_LENGTH:,}: shorten them, as with PCA"
        )


def _fit_vector(name: str, column: pa.Array, length: int, place: str) -> tuple[Feature, list[str]]:
    """One scale serves all the elements, since a pretrained space's distances carry its meaning."""
    _check_width(length, place)
    elements, counts = vectors.split_vectors(kinds.spread(column, _FITTED_ELEMENTS // length))
    numbers = vectors.as_floats(elements)[0][np.repeat(counts == length, counts)]
    rows = np.ma.masked_invalid(numbers.reshape(-1, length).astype(np.float64))
    rows = rows[rows.count(axis=1) > 0]
    notes = []
    if damaged := int((rows.count(axis=1) < length).sum()):
        notes.append(
            f"{place}: {damaged:,} of {len(rows):,} vectors that were sampled have a number that is"
            " missing or infinite. The column's mean is used in its place."
        )
    sizes = np.abs(rows.filled(0)).max(axis=1)
    if sizes.any():  # One huge row would otherwise scale the others to nothing.
        rows = rows[sizes <= 100 * np.median(sizes[sizes > 0])]
    center = rows.mean(axis=0).filled(0) if len(rows) >= TELLING_VECTORS else np.zeros(0)
    deviations = (rows - center if len(center) else rows).compressed()
    scale = np.sqrt(np.square(deviations).sum() / max(len(deviations), 1))
    # Six digits keep the manifest small.
    scale, *means = (float(f"{x:.6g}") for x in (scale if scale > 1e-30 else 1, *center))
    return Feature(name, "vector", length=length, center=tuple(means), scale=scale), notes


def _fit_text(name: str, text: pa.Array, early: bool) -> Feature:
    """A text's first words say most about it, so the longest in a hundred may be cut."""
    counts = words.split_words(kinds.spread(text, TELLING_CELLS * 10)).counts
    usual = int(np.quantile(np.append(counts, 0), 0.99, method="higher"))
    if early:  # Each change of length rebuilds the model, so there are only two until it settles.
        usual = _EARLY_WORDS if usual <= _EARLY_WORDS else MAX_WORDS
    return Feature(name, "text", length=min(max(usual, _MIN_WORDS), MAX_WORDS))


def _fit_list(
    feature: Feature,
    sample: pa.Array,
    parts: Iterable[pa.Array],
    early: bool,
    declared: bool,
    place: str,
) -> tuple[Feature, list[str]]:
    counts = sum((count_lengths(feature, part) for part in parts), count_lengths(feature, []))
    keep_outliers = declared or len(sample) < _TELLING_LISTS
    # `parts` may give each distinct cell once, and a list that many rows have is no outlier.
    length = max(list_length(c, keep_outliers) for c in (counts, count_lengths(feature, sample)))
    if early:
        length = with_room(length)
    notes = []
    if cut := int(counts[length + 1 :].sum()):
        notes.append(
            f"{place}: only the first {length:,} members of a list are used, which cuts {cut:,} of"
            f" {counts.sum():,} lists short."
        )
        if length < MAX_LIST_LENGTH:
            notes[0] += f' For up to {MAX_LIST_LENGTH:,}, set it to "list" {_WHERE}.'
    return dataclasses.replace(feature, length=length), notes


def with_room(length: int) -> int:
    """A followed list's length grows by doubling, since each change rebuilds the model."""
    return max(_EARLY_MEMBERS, 2 ** (length - 1).bit_length())


def _infer_kind(
    name: str, text: pa.Array, numbers: np.ndarray, source: Source, early: bool
) -> Kind:
    """The kind of a column that holds neither vectors nor text."""
    numeric, codes = np.isfinite(numbers), bool(kinds.NAMES_CODES.search(name))
    mostly_numbers = numeric.sum() > 0.9 * len(text)
    if not codes:
        _refuse_thousands(name, text, source, f", or set its kind {_WHERE}")
    if cells.matches(text, rf"{cells.LIST_SEPARATORS}|^\[.*\]$").any():
        only_a_list = (cells.matches(text, cells.LIST_SEPARATORS) & ~numeric).any()
        if codes or only_a_list or not mostly_numbers or not _decimal_commas(name, text, source):
            return "list"
    if early and kinds.NAMES_LISTS.search(name):
        return "list"
    values = np.unique(numbers[numeric])
    has_fractions = (values != np.floor(values)).any()
    if early and not (codes or has_fractions):
        return "integer"  # It has a token for the value, and a bin if that is a number.
    if codes or not mostly_numbers:
        return "category"
    if has_fractions:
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
