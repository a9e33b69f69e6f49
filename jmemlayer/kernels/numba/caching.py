"""Compiles the CPU kernels once, and keeps their machine code on disk where that is safe.

Numba's own cache would not do. It notices only a change to a compiled function's own file, and
importing and starting Numba to read it takes a second. An object file needs only LLVM's linker.
"""

import contextlib
import fcntl
import functools
import hashlib
import importlib
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from llvmlite import binding

from jmemlayer.jax_internals import cache_folders, sources
from jmemlayer.kernels.row_code import ENTRY

_SOURCE = sources.digest(["jmemlayer.kernels", "jmemlayer.jax_internals"], ["numba", "llvmlite"])
_CPU = {"cpu": binding.get_host_cpu_name(), "features": binding.get_host_cpu_features().flatten()}
_DIGEST_BYTES = hashlib.sha256().digest_size
_PATIENCE = 15.0  # In seconds. The largest kernel compiles in about two.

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
    for name, address in symbols.items():
        binding.add_symbol(name, address)  # Numba links what it compiles too.
    return _link(_machine_code(function, signature), function, symbols)


def address_of_text(code: str) -> int:
    """The address of the entry of a program in LLVM's text, which takes a moment to compile."""
    program, machine = binding.parse_assembly(code), _machine()
    program.triple, program.data_layout = machine.triple, str(machine.target_data)
    tuning = binding.create_pipeline_tuning_options(3)
    tuning.loop_unrolling = False  # A short loop would be unrolled first, and then stay scalar.
    passes = binding.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(program, passes)
    return _link(machine.emit_object(program), f"text{len(_LIBRARIES)}", {})


def _link(machine_code: bytes, name: str, symbols: dict[str, int]) -> int:
    library = binding.JITLibraryBuilder().add_object_img(machine_code).add_current_process()
    for symbol, address in symbols.items():
        library.import_symbol(symbol, address)
    _LIBRARIES.append(library.export_symbol(ENTRY).link(_LINKER, name))
    return _LIBRARIES[-1][ENTRY]


def is_missing(function: str) -> bool:
    """Whether compiling `function` now would spare another process the work."""
    folder = _folder()
    return folder is not None and not (folder / function).exists()


def _machine_code(function: str, signature: str) -> bytes:
    """A full disk or a damaged file costs only the time to compile."""
    folder = _folder()
    if folder is None:
        return _compile(function, signature)
    with _turn_at(folder / f"{function}.lock"):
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


@contextlib.contextmanager
def _turn_at(lock: Path) -> Iterator[None]:
    """Waits for a process that is compiling the same function, unless that one seems stuck."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            file, deadline = stack.enter_context(lock.open("ab")), time.monotonic() + _PATIENCE
            while time.monotonic() < deadline:
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(0.01)
        yield


def _compile(function: str, signature: str) -> bytes:
    import numba

    module, name = function.split(".")
    source = getattr(importlib.import_module(f"{__package__}.{module}"), name)
    compiled = numba.cfunc(signature, error_model="numpy")(source)
    program = binding.parse_assembly(compiled.inspect_llvm())
    program.get_function(compiled.native_name).name = ENTRY
    # No kernel raises, but LLVM may keep the calls into Numba's runtime that would report it.
    for name in [each.name for each in program.functions if each.is_declaration]:
        if name.startswith(("numba_", "NRT_")):
            program.link_in(binding.parse_assembly(f"define void @{name}() {{ unreachable }}"))
    return _machine().emit_object(program)


def _machine() -> Any:
    target = binding.Target.from_triple(binding.get_process_triple())
    return target.create_target_machine(**_CPU, opt=3, reloc="pic", codemodel="default")


@functools.cache
def _folder() -> Path | None:
    if _SOURCE is None:
        return None
    version = hashlib.sha256(repr((_SOURCE, _CPU)).encode()).hexdigest()[:16]
    return cache_folders.private(version, os.environ.get("NUMBA_CACHE_DIR"))
