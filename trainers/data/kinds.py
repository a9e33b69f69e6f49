"""Tells what a column holds from its name and a sample of its cells."""

import re

import numpy as np
import pyarrow as pa

from jmemlayer.serving.encoding import cells, vectors, words
from jmemlayer.trainers.data.numbers import read_numbers

FEW_VALUES = 32  # A column with no more than this is a category, whatever its values look like.


def _ending_in(*names: str) -> re.Pattern[str]:
    """Matches `id`, `item_id`, `Item ID` and `itemId`, but not `paid`."""
    capitalised = "|".join(name.capitalize() for name in names)
    return re.compile(rf"((?i:(^|[\s_.-])({'|'.join(names)}))|[a-z]({capitalised}|IDs?))\s*$")


NAMES_CODES = re.compile(r"(?i:(^|[\s_.-])(id|tag|genre|code|category)s?\s*$)|[a-z]I[dD]s?\s*$")
NAMES_LISTS = re.compile(r"(?i)(^|[\s_.-])(ids|tags|genres|codes|categories)\s*$")
_NAMES_IDS = _ending_in("ids?", "uuid", "guid", "skus?", "keys?", "hash", "items?", "history")
_NAMES_LABELS = re.compile(r"(?i)tag|genre|categor|topic|keyword|label|interest")
_NAMES_TEXT = re.compile(r"(?i)title|text|descr|query|caption|headline|subject|summary")
_NAMES_VECTORS = re.compile(r"(?i)embed|vector|(^|[\s_.-])(emb|vec)($|[\s_.-])")
# One word with a digit in it, or with a capital after a small letter: `B00X4`, `dQwEr`.
_LIKE_AN_ID = r"^\S*([0-9]|[a-z][A-Z])\S*$"
_STARTS_WITH_NUMBERS = r"""(?i)^[\[({\s"']*([-+.0-9e]+|nan|null)[\s"']*[\s,;|]"""
_VECTOR_CELLS, _TEXT_CELLS = 200, 2000  # Enough to tell by.


def spread(column: pa.Array, most: int) -> pa.Array:
    """At most `most` cells, evenly spaced."""
    return column.take(np.arange(0, len(column), max(1, -(-len(column) // most))))


def vector_length(name: str, sample: pa.Array, declared: bool = False) -> int:
    """The length of the column's vectors, or 0 if it holds something else.

    Vectors are lists of numbers, mostly of one length, that could not be IDs.
    """
    column = spread(sample.drop_null(), _VECTOR_CELLS)
    if not cells.is_list(column.type):
        column = cells.as_feature_text(column).drop_null()
        listed = cells.matches(column, _STARTS_WITH_NUMBERS)
        if not declared and _share(listed & np.isnan(read_numbers(column))) < 0.5:
            return 0
    elements, counts = vectors.split_vectors(column)
    if not len(counts := counts[counts > 0]):
        return 0
    length = int(np.bincount(counts).argmax())
    if declared:
        return length
    numbers, unreadable = vectors.as_floats(elements)
    numbers = numbers[np.isfinite(numbers)]
    if length < 2 or _share(unreadable) > 0.2 or NAMES_CODES.search(name):
        return 0
    if _NAMES_VECTORS.search(name):
        return length
    alike, has_fractions = _share(counts == length), bool((numbers % 1).any())
    if length < 8:  # Short lists, such as of sizes, may have one length by chance.
        return length if has_fractions and alike > 0.95 and len(counts) >= 8 else 0
    # Whole numbers may be quantised or multi-hot. IDs are not, even if they are padded with -1.
    is_quantised = _share(numbers < -1) > 0.1 and np.abs(numbers).max() < 2**15
    is_multi_hot = np.array_equal(np.unique(numbers), [0, 1])
    return length if alike >= 0.5 and (has_fractions or is_quantised or is_multi_hot) else 0


def is_text(name: str, text: pa.Array) -> bool:
    """Whether cells are phrases, such as titles, and not names such as `New York`, or lists."""
    distinct = text.unique()
    some = spread(distinct, _TEXT_CELLS)
    if not len(some) or NAMES_CODES.search(name) or _share(cells.matches(some, r'^\[["\']')) > 0.5:
        return False
    codes = words.characters(some)[0]
    classes = words.classify(codes)
    letters = np.count_nonzero(classes[(codes < ord("0")) | (codes > ord("9"))])
    if letters < 0.6 * np.count_nonzero(codes != ord(" ")):  # Such as dates.
        return False
    # Words are counted by the spaces after them, so that `sku-9-a` is one. Two Han make a word.
    last = classes[:-1] != words.UNSPACED
    gaps = last & (codes[:-1] != ord(" ")) & np.isin(codes[1:], list(b" |"))
    count = gaps.sum() + np.count_nonzero(classes == words.UNSPACED) / 2
    per_cell, members = count / len(some), cells.split_lists(some)[0]
    if _NAMES_TEXT.search(name) and per_cell > 1.2:
        return True
    separated = _share(cells.matches(some, cells.LIST_SEPARATORS))
    recurring = len(members.unique()) < 0.2 * len(members)
    if count < 2.3 * len(members) and (separated > 0.3 or recurring):  # Such as `Tom Hanks, Meg`.
        return False
    seldom_repeats = len(distinct) > max(FEW_VALUES, len(text) / 2)
    return per_cell >= 4 or (per_cell >= 1.5 and seldom_repeats)


def is_spaced_list(text: pa.Array) -> bool:
    """Whether cells are IDs with spaces between them, such as `N55189 N42782`."""
    some = spread(text, _TEXT_CELLS)
    if not len(some) or cells.matches(some, rf"{cells.LIST_SEPARATORS}|:").any():
        return False
    members, rows = cells.split_lists(some, at_spaces=True)
    # Fewer may be a code or a number with its digits in groups.
    longest = int(np.bincount(rows).max(initial=0))
    return longest > 4 and _share(cells.matches(members, "[0-9]")) > 0.9


def ignores_case(name: str, values: pa.Array, is_list: bool) -> bool:
    """Whether `Paris` and `PARIS` are one value in this column. In a column of IDs they are not.

    `values` are a sample of its cells, or of a list's members.
    """
    if _NAMES_IDS.search(name):
        return False
    distinct = values.unique()
    merged = 1 - len(cells.fold_case(distinct).unique()) / len(distinct) if len(distinct) else 0
    if _NAMES_LABELS.search(name):
        return True
    like_ids = _share(cells.matches(spread(distinct, _TEXT_CELLS), _LIKE_AN_ID)) > 0.9
    if like_ids and (is_list or len(distinct) > FEW_VALUES):
        return merged > 0.2  # A few IDs may differ only in case by chance.
    # A list may name items, so its case is ignored only if the data shows several spellings.
    return merged > 0 or not is_list


def _share(flags: np.ndarray) -> float:
    return float(flags.mean()) if len(flags) else 0.0
