"""Compiles the CPU kernels once, and keeps their machine code on disk where that is safe.

Numba's own cache would not do. It notices only a change to a compiled function's own file, and
importing and starting Numba to read it takes a second. An object file needs only LLVM's linker.
"""

import contextlib
import functools
import hashlib
import importlib
import importlib.metadata
import os
import tempfile
from pathlib import Path
from typing import Any

from llvmlite import binding

from jmemlayer.jax_internals import cache_folders, ffi_layout

# All that a kernel can call. It is read at import, so that it describes the code that is loaded.
_SOURCES = [*sorted(Path(__file__).parents[1].rglob("*.py")), Path(ffi_layout.__file__)]
_CPU = {"cpu": binding.get_host_cpu_name(), "features": binding.get_host_cpu_features().flatten()}
_VERSION = hashlib.sha256(
    repr([*map(importlib.metadata.version, ("numba", "llvmlite")), _CPU]).encode()
    + b"".join(source.read_bytes() for source in _SOURCES if source.is_file())
).hexdigest()[:16]
_ENTRY = "jmemlayer_entry"
_DIGEST_BYTES = hashlib.sha256().digest_size

binding.initialize_native_target()
binding.initialize_native_asmprinter()
# JITLink keeps a kernel's code and constants together. LLVM's older linker maps them separately,
# and aborts the process if they land more than 2 GiB apart.
_LINKER = binding.create_lljit_compiler(use_jit_link=True)
_LIBRARIES: list[Any] = []  # Keeps the machine code alive.


@functools.cache
def address_of(function: str, signature: str, **symbols: int) -> int:
    """The address of a Python function of this package, compiled as a C function.

    The caller keeps other threads out.

    Args:
        function: Such as "handlers.gather". Its module is imported only to compile it.
        signature: In Numba's notation.
        symbols: The addresses that the code asks for by name.
    """
    library = binding.JITLibraryBuilder()
    for name, address in symbols.items():
        library.import_symbol(name, address)
        binding.add_symbol(name, address)  # Numba links what it compiles too.
    library.add_object_img(_machine_code(function, signature))
    _LIBRARIES.append(library.add_current_process().export_symbol(_ENTRY).link(_LINKER, function))
    return _LIBRARIES[-1][_ENTRY]


def _machine_code(function: str, signature: str) -> bytes:
    """A full disk or a damaged file costs only the time to compile."""
    folder = _folder()
    if folder is None:
        return _compile(function, signature)
    with contextlib.suppress(OSError):
        stored = (folder / function).read_bytes()
        digest, code = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        if digest == hashlib.sha256(code).digest():
            return code
    code = _compile(function, signature)
    with contextlib.suppress(OSError), tempfile.NamedTemporaryFile(dir=folder) as draft:
        Path(draft.name).write_bytes(hashlib.sha256(code).digest() + code)
        Path(draft.name).replace(folder / function)
    return code


def _compile(function: str, signature: str) -> bytes:
    import numba

    module, name = function.split(".")
    source = getattr(importlib.import_module(f"{__package__}.{module}"), name)
    compiled = numba.cfunc(signature, error_model="numpy")(source)
    program = binding.parse_assembly(compiled.inspect_llvm())
    program.get_function(compiled.native_name).name = _ENTRY
    # No kernel raises, but LLVM may keep the calls into Numba's runtime that would report it.
    for name in [each.name for each in program.functions if each.is_declaration]:
        if name.startswith(("numba_", "NRT_")):
            program.link_in(binding.parse_assembly(f"define void @{name}() {{ unreachable }}"))
    target = binding.Target.from_triple(binding.get_process_triple())
    machine = target.create_target_machine(**_CPU, opt=3, reloc="pic", codemodel="default")
    return machine.emit_object(program)


@functools.cache
def _folder() -> Path | None:
    if not Path(__file__).with_suffix(".py").is_file():
        return None  # Without the sources, as in a zip file, no change to them could be noticed.
    return cache_folders.private(_VERSION, os.environ.get("NUMBA_CACHE_DIR"))
