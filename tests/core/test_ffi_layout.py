from pathlib import Path

import jax
import pytest

from jmemlayer.jax_internals import ffi_layout


def test_the_offsets_are_those_of_this_jaxlibs_header():
    ffi_layout.check()


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("  XLA_FFI_Args args;", "  int64_t added;\n  XLA_FFI_Args args;", "args.args is word 9"),
        ("  int64_t rank;", "", "Buffer.dims is word 5"),
        ("int64_t* dims;", "int64_t* shape;", "Buffer.dims"),
        ("  _XLA_FFI_API_STRUCT_FIELD(XLA_FFI_Stream_Get);", "", "Schedule is word 17"),
        ("int minor_version;", "int64_t minor_version;", "minor_version"),
        ("XLA_FFI_API_MAJOR 0", "XLA_FFI_API_MAJOR 1", "version 0.3"),
        ("Extension_Metadata = 1", "Extension_Metadata = 2", "Extension_Metadata is 1"),
    ],
)
def test_a_changed_header_is_refused(old, new, complaint):
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
    with pytest.raises(RuntimeError, match=complaint):
        ffi_layout.check(header.replace(old, new))
