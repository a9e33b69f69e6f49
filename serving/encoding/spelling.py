"""Keeps an ID's text among its cached features, since a hashed key cannot be turned back.

A spelling is the ID's UTF-8, padded with zero bytes. It is empty where the key itself, as a signed
integer, is the ID.
"""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import jmemlayer as jml
from jmemlayer.serving.encoding import cells
from jmemlayer.serving.id_rules import Keys, required_ids

MAX_ID_BYTES = 256
WORD_BYTES = 8
UNSPELLED = b"\xff"  # It is not UTF-8, and marks an ID whose text could not be kept.


def spell_ids(ids: cells.Values, id_bytes: int) -> "jml.Int64":
    """The text of each ID as `id_bytes / 8` features, from which `recommend` gives it back.

    Write them as a row's last features, and publish with the same `Retrieval.id_bytes`. Raises
    `ValueError` for an ID that does not fit.

    Args:
        ids: A list or a column of text or integers.
        id_bytes: Room for the longest ID's UTF-8: a multiple of 8, up to 256.

    >>> spell_ids(["sku-9", 720], 16).shape
    (2, 2)
    """
    check_id_bytes(id_bytes, WORD_BYTES)
    column = cells.as_arrow(ids)
    spellings = spellings_of(column, required_ids(column))
    cause = f"is longer than {id_bytes} bytes, or has a NUL character"
    cells.refuse(~fits(spellings, id_bytes), column, cause)
    return jml.int64(to_features(spellings, id_bytes))


def check_id_bytes(id_bytes: Any, least: int = 0) -> None:
    if type(id_bytes) is not int or id_bytes not in range(least, MAX_ID_BYTES + 1, WORD_BYTES):
        raise ValueError(
            f"id_bytes must be a multiple of {WORD_BYTES} from {least} to {MAX_ID_BYTES}, not"
            f" {id_bytes!r}"
        )


def spellings_of(values: cells.Values, parsed: Keys) -> np.ndarray:
    """An array of bytes, for a column and its keys."""
    if not parsed.needs_text.any():
        return np.zeros(len(parsed.keys), "S1")
    text = pc.if_else(parsed.needs_text, cells.as_text(values), "").cast(pa.binary())
    too_long = pc.greater(pc.binary_length(text), MAX_ID_BYTES)
    lost = pc.or_(too_long, pc.match_substring(text, "\0"))
    return from_arrow(pc.if_else(lost, UNSPELLED, text))


def from_arrow(spellings: pa.Array) -> np.ndarray:
    longest = pc.max(pc.binary_length(spellings)).as_py()
    if not longest:
        return np.zeros(len(spellings), "S1")
    padded = pc.ascii_rpad(spellings.view(pa.string()), longest, "\0")  # It counts bytes.
    return np.frombuffer(padded.buffers()[2], f"S{longest}", len(padded)).copy()


def fits(spellings: np.ndarray, id_bytes: int) -> np.ndarray:
    return (np.strings.str_len(spellings) <= id_bytes) & (spellings != UNSPELLED)


def to_features(spellings: np.ndarray, id_bytes: int) -> np.ndarray:
    """int64 `[n, id_bytes / 8]`. A spelling that does not fit is cut, and must not be stored."""
    if not id_bytes:
        return np.zeros((len(spellings), 0), np.int64)
    return spellings.astype(f"S{id_bytes}")[:, None].view("<i8")


def as_written(keys: np.ndarray, features: np.ndarray) -> np.ndarray:
    """Each ID as a `str`, from its key and what `to_features` gave."""
    written = np.array(list(map(str, keys.tolist())), object)
    if (spelled := features.any(axis=1)).any():
        spellings = features[spelled].view(f"S{WORD_BYTES * features.shape[1]}")[:, 0]
        written[spelled] = [text.decode(errors="replace") for text in spellings.tolist()]
    return written


def recovered(keys: np.ndarray) -> np.ndarray:
    """The spellings of keys that were stored without any. A hash is hardly ever a small number."""
    return np.where((keys > -(2**40)) & (keys < 2**40), b"", UNSPELLED)
