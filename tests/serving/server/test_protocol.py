import contextlib
import json
import struct
import tracemalloc

import numpy as np
import pytest
import tritonclient.http as triton
from hypothesis import given, settings
from hypothesis import strategies as st

from jmemlayer.serving.server import protocol
from jmemlayer.serving.server.protocol import DTYPES, Message, Port, ProtocolError
from support.servers import triton_inputs

INPUTS = [
    Port("a", "INT64", (-1,), tuple(DTYPES)),
    Port("b", "FP32", (-1, 2), tuple(DTYPES), optional=True),
]
OUTPUTS = [Port("y", "FP32", (-1,)), Port("z", "BOOL", (-1,))]


def read(message):
    return protocol.read_request(message, INPUTS, OUTPUTS)


def from_triton(inputs, binary, **options):
    build = triton.InferenceServerClient.generate_request_body
    body, length = build(triton_inputs(inputs, binary), **options)
    return Message(body, length and str(length))


def message(*tensors, binary=None, **fields):
    defaults = {"name": "a", "datatype": "INT64", "shape": [1]}
    text = json.dumps({"inputs": [defaults | tensor for tensor in tensors], **fields}).encode()
    return Message(text + (binary or b""), None if binary is None else str(len(text)))


def sized(size, **tensor):
    return {"parameters": {"binary_data_size": size}, **tensor}


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("datatype", [name for name in DTYPES if name != "BF16"])
def test_reads_what_tritonclient_writes(datatype, binary):
    dtype = DTYPES[datatype]
    if dtype.kind in "iu":
        values = [np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1]
    else:
        values = {"b": [True, False] * 2, "O": ["é,[", "", "a\0", "7"]}.get(
            dtype.kind, [0.1, -2, 0, 9]
        )
    array = np.array(values, dtype)
    got = read(from_triton({"a": array, "b": array.reshape(2, 2)}, binary)).inputs
    np.testing.assert_array_equal(got["a"], array, strict=True)
    np.testing.assert_array_equal(got["b"], array.reshape(2, 2), strict=True)


def test_json_data_may_be_nested():
    nested = {"name": "b", "datatype": "FP32", "shape": [2, 2], "data": [[1, 2.5], [3, 4]]}
    assert read(message({"data": [1]}, nested)).inputs["b"].tolist() == nested["data"]


def test_tritonclient_reads_each_output_as_it_asked():
    outputs = {"y": np.array([0.1, 2], np.float32), "z": np.array([True, False])}
    wanted = [triton.InferRequestedOutput("z"), triton.InferRequestedOutput("y", binary_data=False)]
    request = read(from_triton({"a": [1]}, True, outputs=wanted, request_id="42"))
    body, length = protocol.write_response("m", "1", request, outputs, {})
    result = triton.InferenceServerClient.parse_response_body(body, header_length=int(length))
    response = result.get_response()
    assert (response["id"], response["model_name"]) == ("42", "m")
    assert [(out["name"], "data" in out) for out in response["outputs"]] == [("z", 0), ("y", 1)]
    for name, array in outputs.items():
        np.testing.assert_array_equal(result.as_numpy(name), array, strict=True)


def test_an_outputs_choice_overrides_the_requests():
    outputs = [{"name": "y", "parameters": {"binary_data": False}}, {"name": "z"}]
    request = message(
        {"data": [1]}, outputs=outputs, parameters={"binary_data_output": True, "x": 1}
    )
    assert read(request).outputs == {"y": False, "z": True}


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (Message(b"", None), "JSON is not valid"),
        (Message(b"{}", None), "inputs"),
        (Message(b"{}", "3"), "content-length"),
        (Message(b"{}", "-1"), "content-length"),
        (Message(b'{"x":' + b"[" * 10**6, None), "JSON is not valid"),
        (message(), "'a' is missing"),
        (message({"name": "c", "data": [1]}), "'c' is unknown"),
        (message({"data": [1]}, {"data": [1]}), "'a' is given twice"),
        (message({"data": [1]}, outputs=[{"name": "w"}]), "output 'w' is unknown"),
        (message({"datatype": "FP8", "data": [1]}), "'a': its datatype"),
        (message({"shape": [], "data": [1]}), "'a': its shape"),
        (message({"shape": [-1], "data": [1]}), "'a': its shape"),
        (message({"shape": [2**62], "data": [1]}), "'a'.* limit is 100,000"),
        (message({}), "'a': it needs either"),
        (message({"data": [1, 2]}), "'a'.* 1 values"),
        (message({"data": [1.5]}), "'a'.*int.*float"),
        (message({"data": ["1"]}), "'a'.*int.*str"),
        (message({"data": [None]}), "'a'.*int.*null"),
        (message({"data": [2**63]}), "'a'.* fit INT64"),
        (message({"datatype": "UINT8", "data": [-1]}), "'a'.* fit UINT8"),
        (message({"datatype": "FP32", "data": [1e300]}), "'a'.* fit FP32"),
        (message({"datatype": "BYTES", "data": ["\ud800"]}), "JSON is not valid|'a'"),
        (message({"name": "b", "shape": [2, 2], "data": [[1], [2, 3, 4]]}), "'b'"),
        (message({"name": "b", "shape": [2, 2], "data": [[1, 2, 3, 4]]}), "'b'"),
        (message(sized(8), binary=bytes(7)), "'a'.* 7 left"),
        (message(sized(-1), binary=bytes(8)), "'a'.* 8 left"),
        (message(sized(7), binary=bytes(7)), "'a'.* needs 8 bytes"),
        (message(sized(8), binary=bytes(9)), "1 bytes .* no input"),
        (message(sized(8, data=[1]), binary=bytes(8)), "'a': it needs either"),
        (message(sized(4, datatype="BYTES"), binary=struct.pack("<I", 2**32 - 1)), "'a'.* strings"),
        (message(sized(5, datatype="BYTES"), binary=b"\1\0\0\0\xff"), "'a'.*utf-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_told_why(bad, cause):
    with pytest.raises(ProtocolError, match=cause):
        read(bad)


def test_data_beyond_its_shape_is_not_parsed():
    bad = message({"name": "b", "shape": [1, 2], "data": [[]] * 300_000})
    tracemalloc.start()
    with pytest.raises(ProtocolError):
        read(bad)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * len(bad.body)


def check_read_or_refused(fuzzed):
    with contextlib.suppress(ProtocolError):
        for name, array in read(fuzzed).inputs.items():
            assert array.ndim == {"a": 1, "b": 2}[name]
            assert array.size <= len(fuzzed.body)


FUZZ = settings(max_examples=300, derandomize=True, database=None, deadline=None)
NUMBERS = st.integers(-1, 9) | st.sampled_from([10**5, 2**31, 2**63, 2**64, 10**400])
VALUES = st.recursive(
    st.none() | st.booleans() | NUMBERS | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3),
    max_leaves=5,
)
TENSORS = st.fixed_dictionaries(
    {
        "name": st.sampled_from("ab"),
        "datatype": st.sampled_from(list(DTYPES)),
        "shape": st.sampled_from([[0], [1], [2], [0, 2], [1, 2]]) | st.lists(NUMBERS, max_size=2),
    },
    optional={"data": VALUES, "parameters": st.fixed_dictionaries({"binary_data_size": NUMBERS})},
)


@pytest.mark.slow
@FUZZ
@given(st.lists(TENSORS, min_size=1, max_size=2), st.none() | st.binary(max_size=9))
def test_fuzzed_tensors_are_read_or_refused(tensors, binary):
    check_read_or_refused(message(*tensors, binary=binary))


@pytest.mark.parametrize("binary", [False, True])
def test_damaged_bytes_are_read_or_refused(binary):
    good = from_triton({"a": ["ab", "c"], "b": np.ones((2, 2), np.float32)}, binary)
    rng = np.random.default_rng(0)
    for _ in range(10_000):
        body, at = bytearray(good.body), rng.integers(len(good.body))
        source = good.body if rng.random() < 0.5 else rng.bytes(len(good.body))
        start = rng.integers(len(source))
        body[at : at + rng.integers(3)] = source[start : start + rng.integers(3)]
        check_read_or_refused(Message(bytes(body), good.json_length))


@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    st.lists(st.text("a\0\1é猫", max_size=5) | st.sampled_from(["x" * 255, "y" * 256, "\1" * 257]))
)
def test_any_strings_are_read_as_tritonclient_wrote_them(strings):
    strings = strings * 128  # Enough for the faster way to be tried.
    encoded = np.array([text.encode() for text in strings], object)
    assert read(from_triton({"a": encoded}, True)).inputs["a"].tolist() == strings
