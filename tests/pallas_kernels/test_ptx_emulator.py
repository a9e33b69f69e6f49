"""A check of compiled code means something only if wrong code fails it."""

import dataclasses
import re

import numpy as np
import pytest

from jmemlayer.pallas_kernels import gather
from support import h100, ptx_emulator

pytestmark = pytest.mark.h100_compile

COLUMN = np.arange(64, dtype=np.float32).reshape(8, 8)
SLOTS = np.arange(300, dtype=np.int32) % 8


@pytest.fixture(scope="module")
def kernel():
    return h100.compile_for_h100(gather, COLUMN, SLOTS).kernels[0]


def only_threads_below(limit, instruction):
    return f"mov.u32 %t, %tid.x; setp.lt.u32 q, %t, {limit}; @q {instruction};"


@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        (r"ret;", "ret; brkpt;", "unknown instruction"),
        (r"ret;", "rem.u32 %t, %tid.x, 3; ret;", "unknown instruction"),
        (r"\], \{", "+1048576], {", "out of bounds"),
        (r"\], \{", "+-16], {", "out of bounds"),
        (r"\], \{", "+4], {", "misaligned"),
        (r"ret;", only_threads_below(32, "bar.sync 0") + "ret;", "different numbers of barriers"),
        (r"ret;", only_threads_below(5, "vote.sync.ballot.b32 %t, q, -1") + "ret;", "diverges"),
        (r"ret;", only_threads_below(5, "mov.b32 %u, 0") + "not.b32 %t, %u; ret;", "never written"),
        (r"ret;", "again: bra again;", "no `ret`"),
    ],
)
def test_corrupt_ptx_is_rejected(kernel, pattern, replacement, message, monkeypatch):
    monkeypatch.setattr(ptx_emulator, "_MAX_STEPS", 5000)
    ptx, count = re.subn(pattern, replacement, kernel.ptx, count=1)
    assert count == 1
    with pytest.raises(ptx_emulator.PtxError, match=message):
        ptx_emulator.run(dataclasses.replace(kernel, ptx=ptx), [COLUMN, SLOTS, COLUMN[SLOTS]])


def test_store_to_an_input_is_rejected(kernel):
    out = COLUMN[SLOTS]
    out.flags.writeable = False
    with pytest.raises(ptx_emulator.PtxError, match="read-only"):
        ptx_emulator.run(kernel, [COLUMN, SLOTS, out])
