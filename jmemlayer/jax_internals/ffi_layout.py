"""Where XLA's C interface for custom calls keeps the fields that the CPU kernels use.

The kernels are compiled without a C compiler, so they cannot include `xla/ffi/api/c_api.h`.
Each offset counts 64-bit words, and `check` compares it with the header that jaxlib ships.
"""

import ctypes
import re
from pathlib import Path
from typing import Any

import jax

API_MAJOR, API_MINOR = 0, 3  # Later minor versions still serve handlers written for this one.
METADATA_EXTENSION = 1  # The type of the extension with which XLA asks for that version.

_ASSUMED: list[tuple[str, str, int]] = []


def _offset(structs: str, field: str, words: int) -> int:
    """Records that `field` lies `words` into each of `structs`, which spaces separate."""
    _ASSUMED.extend((struct, field, words) for struct in structs.split())
    return words


EXTENSION = _offset("CallFrame", "extension_start", 1)
API = _offset("CallFrame", "api", 2)
CONTEXT = _offset("CallFrame", "ctx", 3)
ARGUMENT = _offset("CallFrame", "args.args", 9)
RESULT = _offset("CallFrame", "rets.rets", 14)

DATA = _offset("Buffer", "data", 3)
DIMENSIONS = _offset("Buffer", "dims", 5)

EXTENSION_TYPE = _offset("Metadata_Extension", "extension_base.type", 1)
METADATA = _offset("Metadata_Extension", "metadata", 3)
VERSION = _offset("Metadata", "api_version.major_version", 3)
_offset("Metadata", "api_version.minor_version", VERSION)  # The upper half of the same word.

DESTROY_ERROR = _offset("Api", "XLA_FFI_Error_Destroy", 8)
SCHEDULE = _offset("Api", "XLA_FFI_ThreadPool_Schedule", 17)
NUM_THREADS = _offset("Api", "XLA_FFI_ThreadPool_NumThreads", 18)

# The requests that those three functions take. Each starts with its size in bytes.
REQUEST_CONTEXT = _offset("ThreadPool_Schedule_Args ThreadPool_NumThreads_Args", "ctx", 2)
ERROR = _offset("Error_Destroy_Args", "error", 2)
TASK = _offset("ThreadPool_Schedule_Args", "task", 3)
TASK_DATA = _offset("ThreadPool_Schedule_Args", "data", 4)
THREAD_COUNT = _offset("ThreadPool_NumThreads_Args", "num_threads", 3)


def check(header: str | None = None) -> None:
    """Raises `RuntimeError` unless all of the above holds in `header`, by default jaxlib's."""
    header = header or Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
    header = re.sub(r"//.*", "", header)
    found = {
        name: int(value)
        for name, value in re.findall(r"XLA_FFI_(API_M\w+|Extension_Metadata)[ =]+(\d+)", header)
    }
    holds = {
        f"the API is version {API_MAJOR}.{API_MINOR} or a later minor one": (
            found.get("API_MAJOR") == API_MAJOR and found.get("API_MINOR", -1) >= API_MINOR
        ),
        f"Extension_Metadata is {METADATA_EXTENSION}": (
            found.get("Extension_Metadata") == METADATA_EXTENSION
        ),
    }
    for struct, field, words in _ASSUMED:
        holds[f"{struct}.{field} is word {words}"] = _word_of(header, struct, field) == words
    if broken := [claim for claim, true in holds.items() if not true]:
        raise RuntimeError(
            f"XLA's c_api.h in jax {jax.__version__} is not what the CPU kernels assume, that "
            + "; ".join(broken)
            + ". Use implementation='xla', or a jax that jmemlayer supports."
        )


def _word_of(header: str, struct: str, field: str) -> int | None:
    kind, offset = _c_type(header, f"XLA_FFI_{struct}"), 0
    for name in field.split("."):
        if not hasattr(kind, name):
            return None
        kind, offset = dict(kind._fields_)[name], offset + getattr(kind, name).offset
    return offset // 8


def _c_type(header: str, name: str) -> Any:
    """A ctypes type of the same size and layout as the one that `header` calls `name`."""
    if name.endswith("*") or name in ("size_t", "int64_t", "uint64_t"):
        return ctypes.c_int64
    body = re.search(rf"struct {name} {{(.*?)}}", header, re.DOTALL)
    if body is None:
        return ctypes.c_int32  # The header's other members are enums and 32-bit integers.
    members = re.sub(r"_XLA_FFI_API_STRUCT_FIELD\((\w+)\)", r"void* \1", body[1])
    fields = [(f, _c_type(header, kind)) for kind, f in re.findall(r"(\S+) (\w+);", members)]
    return type(name, (ctypes.Structure,), {"_fields_": fields})
