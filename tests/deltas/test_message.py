import json
import struct
import tracemalloc
import zlib
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

from jmemlayer import FormatError, deltas
from jmemlayer.deltas import message

POSITION = deltas.Position(2**60 + 1, 7)
ROWS = deltas.Rows(
    np.int32([3, 9]),
    {
        "tags": np.uint16([2, 1]),
        "keys": np.uint32([[5, 2**32 - 1], [0, 0]]),
        "rows": np.int8([[-127, 0, 127], [0, 0, 0]]),
        "scales": np.float32([0.5, 0]),
    },
)
DENSE = {
    "head/kernel": np.arange(6, dtype=np.float32).reshape(2, 3).T,
    "scale": np.array(1.5, jnp.bfloat16),
    "empty": np.zeros((0, 4), bool),
}
DELTA = deltas.Delta(deltas.Channel.PARAMETERS, {"users": ROWS}, DENSE, 1.25)
DATA = deltas.encode(POSITION, DELTA)
INDEX_END = 36 + struct.unpack_from("<I", DATA, 32)[0]


def sealed(body):
    return bytes(body) + struct.pack("<I", zlib.crc32(body))


def with_index(index):
    body = DATA[:32] + struct.pack("<I", len(index)) + index
    return sealed(body + bytes(-len(body) % 16) + DATA[INDEX_END + -INDEX_END % 16 : -4])


@pytest.mark.parametrize("source", ["encoded", "version 1"])
def test_a_message_holds_its_delta(source):
    data = DATA if source == "encoded" else Path(__file__).with_name("version1.delta").read_bytes()
    position, delta = deltas.decode(data)
    assert (position, delta.channel, delta.changed_at) == (POSITION, DELTA.channel, 1.25)
    np.testing.assert_array_equal(delta.tables["users"].slots, ROWS.slots, strict=True)
    for got, wanted in (delta.tables["users"].entries, ROWS.entries), (delta.parameters, DENSE):
        assert got.keys() == wanted.keys()
        for name in wanted:
            np.testing.assert_array_equal(got[name], wanted[name], strict=True)


def test_every_truncation_and_every_flipped_byte_is_refused():
    for at in range(len(DATA)):
        for damaged in DATA[:at], DATA[:at] + bytes([DATA[at] ^ 1 << at % 8]) + DATA[at + 1 :]:
            with pytest.raises(FormatError):
                deltas.decode(damaged)


def test_damage_behind_a_valid_checksum_is_refused_or_harmless():
    rng, refused = np.random.default_rng(0), 0
    odd = [None, -1, 2**31 - 1, 2**70, 1.5, True, "O", "V8", "9999999f4", [], {}, [2**30] * 9]
    tracemalloc.start()
    for _ in range(1500):
        body = np.frombuffer(DATA[:-4], np.uint8).copy()
        body[rng.integers(len(body), size=2)] = rng.integers(256, size=2)
        node = index = json.loads(DATA[36:INDEX_END])
        while True:
            key = rng.choice(list(node)) if isinstance(node, dict) else rng.integers(len(node))
            if not (isinstance(node[key], dict | list) and node[key]) or rng.random() < 0.15:
                break
            node = node[key]
        node[key] = odd[rng.integers(len(odd))]
        for data in sealed(body), with_index(json.dumps(index).encode()):
            try:
                _, delta = deltas.decode(data)
            except FormatError:
                refused += 1
            else:
                assert len(deltas.encode(POSITION, delta)) <= len(data) + 16
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert refused > 2500 and peak < 2**22


@pytest.mark.parametrize("slots", [[9, 3], [3, 3], [-1, 3], [3]])
def test_slots_are_distinct_and_match_their_columns(slots):
    delta = DELTA._replace(tables={"users": ROWS._replace(slots=np.int32(slots))})
    with pytest.raises(FormatError, match="slot"):
        deltas.decode(deltas.encode(POSITION, delta))


def test_limits_and_versions_are_named(monkeypatch):
    assert deltas.decode(with_index(DATA[36:INDEX_END]))[0] == POSITION
    with pytest.raises(FormatError, match="RecursionError"):
        deltas.decode(with_index(b"[" * 10**6))
    with pytest.raises(FormatError, match="its index 4,194,304"):
        deltas.decode(with_index(b" " * (2**22 + 1)))
    with pytest.raises(FormatError, match="format version 2"):
        deltas.decode(sealed(DATA[:4] + b"\2" + DATA[5:-4]))
    monkeypatch.setattr(message, "MAX_MESSAGE_BYTES", 100)
    with pytest.raises(FormatError, match="may have 100 bytes"):
        deltas.decode(DATA)
    with pytest.raises(FormatError, match="may have 100 bytes"):
        deltas.encode(POSITION, DELTA)
