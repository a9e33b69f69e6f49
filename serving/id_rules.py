"""The rules that turn an ID, however it is written, into its 64-bit key.

They decide the stored keys, so they are part of the artifact's format:

- An integer in [-2^63, 2^64) is its own key, modulo 2^64. `720`, `720.0` and `"720"` are one ID.
- Any other text, `"007"` included, is trimmed and hashed: XXH3-64 of its UTF-8, with seed 0.
- A number that has lost digits, such as `1.2E+18`, is refused.
- An empty user is one who is logged out, and has the key `UNKNOWN_USER`.
"""

import re
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

import jmemlayer as jml
from jmemlayer.serving.encoding.cells import (
    Values,
    as_arrow,
    as_strings,
    as_text,
    filled,
    flags,
    matches,
    refuse,
)

# The key of a user who has no ID, such as one who is logged out. It is as arbitrary as a hash, so
# no real ID is likely to have it.
UNKNOWN_USER = -0x3C6E_F372_FE94_F82B

_ZERO_FRACTION = r"(\.0*|,00?)"
_INTEGER = rf"^-?(0|[1-9][0-9]{{0,19}}){_ZERO_FRACTION}?$"
# Programs write an exponent with its sign, which keeps a hexadecimal ID such as 12e45 out of it.
_EXPONENT = r"^-?[0-9]([.,][0-9]+)?[eE][+-][0-9]{1,3}$"
# These two search cells that are joined by NUL, and have one at each end.
_MAY_BE_A_NUMBER = re.compile(rb"\0[-+.,0-9eE]*+\0")  # Or is empty.
_NOT_A_PLAIN_INTEGER = re.compile(rb"\0(?!(?:0|[1-9][0-9]{0,17}+)\0|\Z)")
# Spreadsheets write shorter integers in full.
_FIRST_ABBREVIATED = 10**11
_ROUNDED = "has been rounded, as by a spreadsheet or a float column: export IDs as integers or text"


class Keys(NamedTuple):
    """The keys of a column's cells."""

    keys: np.ndarray  # int64[n], 0 for an empty cell
    present: np.ndarray  # bool[n]
    needs_text: np.ndarray  # bool[n]: the ID is not its key as a signed integer
    # Negative integers and those from 2^63 up share keys, so one set of IDs cannot have both.
    has_negative: bool = False
    has_unsigned: bool = False


def hash_text(text: str) -> np.int64:
    """Returns the XXH3-64 hash of `text`, as a signed integer."""
    return np.uint64(xxhash.xxh3_64_intdigest(text.encode())).view(np.int64)


def parse_ids(values: Values) -> Keys:
    """Returns the key of each cell in a column of IDs.

    Args:
        values: A list, an array or an Arrow column of text or numbers.

    Raises:
        ValueError: An ID has been rounded.

    Example:
        >>> parsed = parse_ids([720, "720.0", None])
        >>> parsed.keys.tolist(), parsed.present.tolist()
        ([720, 720, 0], [True, True, False])
    """
    if (strings := as_strings(values)) is not None:
        joined = "\0".join(map(str.strip, strings)).encode()
        if parsed := _ordinary_keys(joined, len(strings)):
            return parsed
    cells = as_arrow(values)
    if pa.types.is_integer(cells.type):
        return _integer_keys(cells)
    if pa.types.is_floating(cells.type):
        numbers = cells.to_numpy(zero_copy_only=False)
        refuse(np.abs(numbers) >= 2.0 ** (np.finfo(numbers.dtype).nmant + 1), cells, _ROUNDED)
    # Digits need no trimming, so they are looked for first.
    text = cells if pa.types.is_string(cells.type) else as_text(cells)
    if _all_plain_integers(text):
        return _integer_keys(text.cast(pa.int64()))
    text = as_text(text)
    present = filled(text)
    given = text if present.all() else text.filter(present)
    joined = pc.binary_join(pa.ListArray.from_arrays([0, len(given)], given), "\0")
    if ordinary := _ordinary_keys(joined[0].as_buffer().to_pybytes(), len(given)):
        keys = np.zeros(len(text), np.int64)
        keys[present] = ordinary.keys
        return Keys(keys, present, present & ordinary.needs_text[0])
    return _text_keys(_expand_exponents(text))


def required_ids(values: Values) -> Keys:
    """Does what `parse_ids` does for `values`, but raises `ValueError` for an empty cell."""
    parsed = parse_ids(values)
    if not parsed.present.all():
        refuse(~parsed.present, as_arrow(values), "is not an ID")
    return parsed


def user_ids(values: Values) -> Keys:
    """Applies the rules to a column of users, in which an empty cell is `UNKNOWN_USER`.

    Args:
        values: A list, an array or an Arrow column of text or integers.

    Example:
        >>> user_ids([7, None]).keys.tolist() == [7, UNKNOWN_USER]
        True
    """
    parsed = parse_ids(values)
    return parsed._replace(keys=np.where(parsed.present, parsed.keys, UNKNOWN_USER))


def encode_ids(ids: Any) -> "jml.Int64":
    """The keys that the server gives to `ids`, in the form that the layers and `Predictor` take.

    Train on them, and clients can send the same IDs as text. Raises `ValueError` for an ID that
    is empty, or that has been rounded.

    Args:
        ids: Text or integers: one, nested lists, an array of any shape, or an Arrow column.

    >>> np.asarray(encode_ids(["720", "sku-9"]))[0].item()
    720
    """
    if isinstance(ids, pa.Array | pa.ChunkedArray):
        ids = as_arrow(ids)
        nested, shape = pa.types.is_nested(ids.type), (len(ids),)
    else:
        # As objects, a list that mixes large integers with floats or text loses no digits.
        array = np.asarray(ids, None if hasattr(ids, "__array__") else object)
        ids, shape = array.ravel(), array.shape
        nested = ids.dtype == object and any(
            issubclass(kind, list | tuple | np.ndarray) for kind in set(map(type, ids))
        )
    if nested:
        raise ValueError("lists of IDs must have one length: encode each list by itself")
    return jml.int64(required_ids(ids).keys.reshape(shape))


def _integer_keys(cells: pa.Array) -> Keys:
    present = flags(cells.is_valid()) if cells.null_count else np.ones(len(cells), bool)
    keys = (cells.fill_null(0) if cells.null_count else cells).to_numpy().astype(np.int64)
    unsigned = (keys < 0) & pa.types.is_unsigned_integer(cells.type)
    return Keys(keys, present, unsigned, bool(((keys < 0) & ~unsigned).any()), bool(unsigned.any()))


def _ordinary_keys(joined: bytes, count: int) -> Keys | None:
    """A shortcut for trimmed cells, joined by NUL, that are all hashed or all plain integers.

    A request's IDs nearly always are, and the general rules would take several times as long.
    """
    enclosed = b"\0%b\0" % joined
    hashed = not _MAY_BE_A_NUMBER.search(enclosed)
    if not hashed and _NOT_A_PLAIN_INTEGER.search(enclosed):
        return None
    if len(ids := joined.split(b"\0")) != count:
        return None
    keys = np.fromiter(map(xxhash.xxh3_64_intdigest if hashed else int, ids), np.uint64, count)
    return Keys(keys.view(np.int64), np.ones(count, bool), np.full(count, hashed))


def _all_plain_integers(text: pa.Array) -> bool:
    """The common case, recognised several times faster than by a regular expression."""
    if not pc.all(pc.ascii_is_decimal(text)).as_py():
        return False
    length = pc.binary_length(text).fill_null(0).to_numpy()
    return length.max() <= 18 and not (flags(pc.starts_with(text, "0")) & (length > 1)).any()


def _expand_exponents(text: pa.Array) -> pa.Array:
    exponents = matches(text, _EXPONENT)
    if not exponents.any():
        return text
    rounded = np.zeros(len(text), bool)
    expanded = []
    for row, cell in zip(
        np.flatnonzero(exponents), text.filter(exponents).to_pylist(), strict=True
    ):
        number = Decimal(cell.replace(",", "."))
        spelled_out = len(number.as_tuple().digits) > number.adjusted() and abs(number) < 2**53
        rounded[row] = abs(number) >= _FIRST_ABBREVIATED and not spelled_out
        expanded.append(format(number.normalize(), "f"))
    refuse(rounded, text, _ROUNDED)
    return pc.replace_with_mask(text, pa.array(exponents), pa.array(expanded, pa.string()))


def _text_keys(text: pa.Array) -> Keys:
    keys = np.zeros(len(text), np.int64)
    present = filled(text)
    integer = matches(text, _INTEGER)
    has_negative, unsigned = False, np.zeros(len(text), bool)
    if integer.any():
        digits = pc.replace_substring_regex(text.filter(integer), f"{_ZERO_FRACTION}$", "")
        wide = digits.cast(pa.decimal128(38, 0))
        low, high = np.frombuffer(wide.buffers()[1], np.int64, 2 * len(wide)).reshape(-1, 2).T
        negative = (high == -1) & (low < 0)
        has_negative, unsigned[integer] = bool(negative.any()), (high == 0) & (low < 0)
        keys[integer] = low
        integer[np.flatnonzero(integer)] = (high == 0) | negative
    hashed = present & ~integer
    words = text.filter(hashed).cast(pa.binary()).to_numpy(zero_copy_only=False)
    keys[hashed] = np.fromiter(map(xxhash.xxh3_64_intdigest, words), np.uint64).view(np.int64)
    return Keys(keys, present, hashed | unsigned, has_negative, bool(unsigned.any()))
