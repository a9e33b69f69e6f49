"""Messages of the Open Inference Protocol (KServe v2), with Triton's binary tensor extension."""

import contextlib
import functools
import math
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import msgspec
import numpy as np

JSON_LENGTH_HEADER = "inference-header-content-length"
MAX_ROWS = 100_000  # Of any tensor: candidates, or a shard's slots.
BYTES = "BYTES"
DTYPES: dict[str, np.dtype] = {
    "BOOL": np.dtype(bool),
    **{
        f"{sign}INT{n}": np.dtype(f"{sign}int{n}".lower())
        for sign in ("", "U")
        for n in (8, 16, 32, 64)
    },
    **{f"FP{n}": np.dtype(f"float{n}") for n in (16, 32, 64)},
    "BF16": jnp.dtype("bfloat16"),
    BYTES: np.dtype(object),
}

_DATATYPES = {dtype: name for name, dtype in DTYPES.items()}
_JSON_TYPES = {"b": bool, "i": int, "u": int, "O": str}  # By NumPy's kind; the rest are floats.
_MAX_RANK = 32
_MANY_STRINGS = 128  # For fewer, a plain loop is quicker than NumPy.
_JSON_PART = 4096
_LENGTH = struct.Struct("<I")


class ProtocolError(ValueError):
    """A message that is malformed, or not what the model takes."""


class Port(NamedTuple):
    """An input or an output of a model. In `shape`, -1 is any size."""

    name: str
    datatype: str
    shape: tuple[int, ...]
    alternatives: tuple[str, ...] = ()  # Other datatypes that it takes.
    optional: bool = False
    other_shapes: tuple[tuple[int, ...], ...] = ()  # That it takes too.
    shape_hint: str = ""  # Follows an error about its shape.

    def metadata(self) -> dict[str, Any]:
        fields = {"name": self.name, "datatype": self.datatype, "shape": self.shape}
        return fields | ({"optional": True} if self.optional else {})


class Parameters(msgspec.Struct):
    """Those that mean something here. Any others are skipped."""

    binary_data_size: int | None = None
    binary_data: bool | None = None
    binary_data_output: bool = False
    k: int | None = None
    table: str = ""  # These three pass between a front and its shards.
    shard: str = ""
    lineage: str = ""


class _Tensor(msgspec.Struct):
    name: str
    datatype: str
    shape: list[int]
    parameters: Parameters | None = None
    data: msgspec.Raw = msgspec.Raw()  # Parsed only once the shape is known to be allowed.


class _Wanted(msgspec.Struct):
    name: str
    parameters: Parameters | None = None


class _Request(msgspec.Struct):
    inputs: list[_Tensor]
    outputs: list[_Wanted] | None = None
    id: str | None = None
    parameters: Parameters | None = None


class _Response(msgspec.Struct):
    outputs: list[_Tensor]
    parameters: Parameters | None = None


class Request(NamedTuple):
    inputs: dict[str, np.ndarray]
    outputs: dict[str, bool]  # Those to return, in order, and whether each is to be binary.
    id: str | None
    parameters: Parameters


class Message(NamedTuple):
    """An HTTP body, and the length of its JSON if binary data follows that."""

    body: bytes
    json_length: str | None

    @property
    def headers(self) -> dict[str, str]:
        if self.json_length is None:
            return {"content-type": "application/json"}
        return {"content-type": "application/octet-stream", JSON_LENGTH_HEADER: self.json_length}


def datatype_of(dtype: Any) -> str:
    if jnp.dtype(dtype) not in _DATATYPES:
        raise ValueError(f"the inference protocol has no type for {dtype}")
    return _DATATYPES[jnp.dtype(dtype)]


def read_request(
    message: Message, inputs: Sequence[Port], outputs: Sequence[Port], skip_unknown: bool = False
) -> Request:
    """Raises `ProtocolError`, before it allocates anything that the message only claims to hold."""
    request, binary = _split(message, _Request)
    parameters, names = request.parameters or Parameters(), [port.name for port in outputs]
    wanted = {}
    for output in request.outputs or map(_Wanted, names):
        if output.name not in names:
            raise ProtocolError(
                f"the output {output.name[:80]!r} is unknown: the model has {names}"
            )
        chosen = (output.parameters or Parameters()).binary_data
        wanted[output.name] = parameters.binary_data_output if chosen is None else chosen
    known = {port.name for port in inputs}
    skipped = [
        Port(tensor.name, BYTES, (-1,) * max(1, len(tensor.shape)), tuple(DTYPES))
        for tensor in request.inputs
        if skip_unknown and tensor.name not in known
    ]
    arrays = _read_tensors("input", request.inputs, binary, [*inputs, *skipped])
    arrays = {name: array for name, array in arrays.items() if name in known}
    return Request(arrays, wanted, request.id, parameters)


def has_more_rows(message: Message, rows: int) -> bool:
    """Whether an input claims over `rows` rows. No values are read."""
    if len(message.body) <= rows:
        return False
    try:
        request, _ = _split(message, _Request)
    except ProtocolError:
        return False
    return any(tensor.shape[:1] > [rows] for tensor in request.inputs)


def write_response(
    model: str,
    version: str,
    request: Request,
    outputs: Mapping[str, np.ndarray],
    parameters: Mapping[str, str],
) -> Message:
    fields: dict[str, Any] = {"model_name": model, "model_version": version, "id": request.id or ""}
    if parameters:
        fields["parameters"] = parameters
    return _write(fields, "outputs", outputs, request.outputs)


def write_request(inputs: Mapping[str, np.ndarray], **parameters: str | int) -> Message:
    """In binary both ways."""
    fields = {"parameters": {"binary_data_output": True, **parameters}}
    return _write(fields, "inputs", inputs, dict.fromkeys(inputs, True))


def read_response(
    message: Message, outputs: Sequence[Port]
) -> tuple[dict[str, np.ndarray], Parameters]:
    response, binary = _split(message, _Response)
    arrays = _read_tensors("output", response.outputs, binary, outputs)
    return arrays, response.parameters or Parameters()


def _split(message: Message, schema: type) -> tuple[Any, memoryview]:
    body, given = memoryview(message.body), message.json_length
    if given is not None and not (
        given.isdecimal() and len(given) < 19 and int(given) <= len(body)
    ):
        raise ProtocolError(f"{JSON_LENGTH_HEADER} must be from 0 to the body's {len(body)} bytes")
    length = len(body) if given is None else int(given)
    with _as_protocol_error("the JSON is not valid"):
        return msgspec.json.decode(body[:length], type=schema), body[length:]


def _read_tensors(
    role: str, tensors: Sequence[_Tensor], binary: memoryview, ports: Sequence[Port]
) -> dict[str, np.ndarray]:
    known, arrays = {port.name: port for port in ports}, {}
    for tensor in tensors:
        what = f"the {role} {tensor.name[:80]!r}"
        if tensor.name not in known:
            raise ProtocolError(f"{what} is unknown: the model has {list(known)}")
        if tensor.name in arrays:
            raise ProtocolError(f"{what} is given twice")
        size = tensor.parameters.binary_data_size if tensor.parameters else None
        with _as_protocol_error(what):
            _check(tensor, known[tensor.name])
            if (size is None) != bool(len(tensor.data)):
                raise ValueError("it needs either data or binary_data_size")
            if size is None:
                array = _from_json(tensor)
            elif 0 <= size <= len(binary):
                array, binary = _from_binary(tensor, binary[:size]), binary[size:]
            else:
                raise ValueError(f"its binary_data_size must be from 0 to the {len(binary)} left")
            arrays[tensor.name] = array.reshape(tensor.shape)
    for port in ports:
        if port.name not in arrays and not port.optional:
            raise ProtocolError(f"the {role} {port.name!r} is missing")
    if binary:
        raise ProtocolError(f"{len(binary)} bytes of binary data belong to no {role}")
    return arrays


def _check(tensor: _Tensor, port: Port) -> None:
    datatypes = (port.datatype, *port.alternatives)
    if tensor.datatype not in datatypes:
        raise ValueError(f"its datatype must be {' or '.join(datatypes)}, not {tensor.datatype!r}")
    if not any(_fits(tensor.shape, shape) for shape in (port.shape, *port.other_shapes)):
        raise ValueError(
            f"its shape must be {list(port.shape)}, not {tensor.shape[:_MAX_RANK]}{port.shape_hint}"
        )
    if tensor.shape[0] > MAX_ROWS:
        raise ValueError(f"it has {tensor.shape[0]:,} rows, and the limit is {MAX_ROWS:,}")


def _fits(shape: Sequence[int], wanted: Sequence[int]) -> bool:
    return len(shape) == len(wanted) and all(
        size == fixed if fixed >= 0 else size >= 0
        for size, fixed in zip(shape, wanted, strict=True)
    )


def _from_binary(tensor: _Tensor, data: memoryview) -> np.ndarray:
    count, dtype = math.prod(tensor.shape), DTYPES[tensor.datatype]
    if tensor.datatype == BYTES:
        text = bytes(data)
        quickly = _short_strings(text, count) if count >= _MANY_STRINGS else None
        return np.fromiter(quickly or _strings(text, count), object, count)
    if len(data) != count * dtype.itemsize:
        raise ValueError(f"its shape needs {count * dtype.itemsize} bytes, not {len(data)}")
    if dtype.kind == "b":
        return np.frombuffer(data, np.uint8) != 0
    return np.require(np.frombuffer(data, dtype), requirements="A")  # JSON has any length.


def _short_strings(data: bytes, count: int) -> list[str] | None:
    """A faster `_strings` for the usual case: each is under 256 bytes, and has no NUL."""
    # Each length is then one byte and three NULs, which show where the strings start.
    marked = np.frombuffer(data.replace(bytes(4), b"\1\0\0\0"), np.uint8)
    if len(data) - np.count_nonzero(marked) != 3 * count:
        return None
    nuls, blanked = np.flatnonzero(marked == 0), np.frombuffer(data, np.uint8).copy()
    starts = nuls[::3] - 1
    ends = starts + 4 + blanked[starts]
    follow = starts[0] == 0 and ends[-1] == len(data) and (ends[:-1] == starts[1:]).all()
    if not (follow and (nuls[2::3] == starts + 3).all()):
        return None
    blanked[starts] = 1  # Each length becomes the same separator, which is valid UTF-8.
    return str(blanked.data, "utf-8").split("\1\0\0\0")[1:]


def _strings(data: bytes, count: int) -> list[str]:
    strings, end, unpack = [], 0, _LENGTH.unpack_from
    with contextlib.suppress(struct.error):
        for _ in range(count):
            start = end + 4
            end = start + unpack(data, end)[0]
            strings.append(data[start:end])
    if (len(strings), end) != (count, len(data)):
        raise ValueError(f"its bytes are not {count} strings, each after its length")
    return [string.decode() for string in strings]


def _from_json(tensor: _Tensor) -> np.ndarray:
    count, dtype, text = math.prod(tensor.shape), DTYPES[tensor.datatype], bytes(tensor.data)
    mismatch = ValueError(f"its data must have the {count} values of its shape {tensor.shape}")
    # Counted first, since Python's objects take many times the memory of their text.
    if tensor.datatype != BYTES and text.count(b",") > count:
        raise mismatch
    rank = len(tensor.shape) if text[1:].lstrip().startswith(b"[") else 1
    values = _list_decoder(_JSON_TYPES.get(dtype.kind, float), rank).decode(text)
    try:
        with np.errstate(over="raise"):
            array = np.array(values, dtype)
    except ArithmeticError:
        raise ValueError(f"it has a value that does not fit {tensor.datatype}") from None
    if array.shape not in ((count,), tuple(tensor.shape)):
        raise mismatch
    return array


@functools.cache
def _list_decoder(element: Any, rank: int) -> msgspec.json.Decoder:
    for _ in range(rank):
        element = list[element]
    return msgspec.json.Decoder(element)


def _to_binary(array: np.ndarray) -> bytes:
    if array.dtype != object:
        return array.tobytes()
    return b"".join(_LENGTH.pack(len(text)) + text for text in map(str.encode, array.flat))


def _to_json(array: np.ndarray) -> msgspec.Raw:
    """In parts, since no other thread can run during one."""
    flat = array.ravel()
    parts = (flat[start : start + _JSON_PART] for start in range(0, len(flat), _JSON_PART))
    return msgspec.Raw(b"[%b]" % b",".join(msgspec.json.encode(p.tolist())[1:-1] for p in parts))


def _write(
    fields: dict[str, Any], key: str, arrays: Mapping[str, np.ndarray], binary: Mapping[str, bool]
) -> Message:
    listed, parts = [], []
    for name, as_binary in binary.items():
        array = arrays[name]
        tensor: dict[str, Any] = {"name": name, "datatype": _DATATYPES[array.dtype]}
        tensor["shape"] = array.shape
        if as_binary:
            parts.append(_to_binary(array))
            listed.append(tensor | {"parameters": {"binary_data_size": len(parts[-1])}})
        else:
            listed.append(tensor | {"data": _to_json(array)})
    text = msgspec.json.encode(fields | {key: listed})
    return Message(b"".join([text, *parts]), str(len(text)) if parts else None)


@contextlib.contextmanager
def _as_protocol_error(what: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise ProtocolError(f"{what}: {str(error)[:300]}") from None
