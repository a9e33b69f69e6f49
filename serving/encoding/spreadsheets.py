"""Rewrites numbers as spreadsheets save them, such as `1.234,5`, into plain ones.

Files are put through it as they are read. Requests are not, except by a run that was published with
version 1 of the input encoding, which read every cell this way.
"""

from __future__ import annotations

import pyarrow as pa
import pyarrow.compute as pc

_DECIMAL_COMMA = r"^[+-]?([0-9]+,[0-9]*|,[0-9]+)([eE][+-]?[0-9]+)?$"
# Thousands separators, where the rest of the number shows that they are not decimal marks.
_GROUPED = {
    ",": r"^[+-]?[0-9]{1,3}(,[0-9]{3})+\.[0-9]+$",
    r"\.": r"^[+-]?[0-9]{1,3}(\.[0-9]{3})+,[0-9]+$",
    r"\pZ": r"^[+-]?[0-9]{1,3}(\pZ[0-9]{3})+([.,][0-9]+)?$",
}


def plain_numbers(text: pa.Array) -> pa.Array:
    """Returns trimmed `text` without thousands separators or decimal commas in its numbers.

    >>> plain_numbers(pa.array(["12,5", "1.234,5", "1,234.5", "a,b"])).to_pylist()
    ['12.5', '1234.5', '1234.5', 'a,b']
    """
    if not pc.any(pc.match_substring_regex(text, r"[,\pZ]")).as_py():
        return text
    for separator, pattern in _GROUPED.items():
        if pc.any(grouped := pc.match_substring_regex(text, pattern)).as_py():
            text = pc.if_else(grouped, pc.replace_substring_regex(text, separator, ""), text)
    has_comma = pc.match_substring_regex(text, _DECIMAL_COMMA)
    return pc.if_else(has_comma, pc.replace_substring(text, ",", "."), text)
