"""The `jmemlayer` command. Each command imports what it needs, so that `--help` is quick."""

import atexit
import ctypes
import functools
import gc
import io
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import Annotated, Any

import typer

from jmemlayer.cli import compare, recommend, score, serve, train, versions

app = typer.Typer(
    help="Train a ranker with a memory layer on an event log, publish it and score with it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3  # From glibc's malloc.h.


def _trade_memory_for_time() -> None:
    """For a command that ends. One that runs for months must give memory back promptly."""
    gc.set_threshold(100_000)  # Imports and tracing make many objects and little garbage.
    if sys.platform == "linux" and "CS_GNU_LIBC_VERSION" in os.confstr_names:
        # Or each batch's arrays would be mapped afresh, at the cost of a fault for every page.
        for option in _M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD:
            ctypes.CDLL(None).mallopt(option, 2**25 if option == _M_MMAP_THRESHOLD else 2**26)


def _in_own_process(command: Callable[..., None]) -> Callable[..., None]:
    """Adds what speeds a command up, but would not suit a process that it shared."""

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        if command is not serve.serve and not arguments.get("follow"):
            _trade_memory_for_time()
        from jmemlayer.jax_internals import program_cache, trace_cache
        from jmemlayer.kernels.numba import ahead

        # The demo is left out, since its own two processes share the compiling.
        kernels = {
            train.train: ahead.TRAINING,
            compare.compare: ahead.TRAINING,
            score.score: ahead.SCORING,
            recommend.recommend: ahead.SERVING,
            serve.serve: ahead.SERVING,
        }.get(command, ())
        with ahead.compiling(kernels), program_cache.enabled(), trace_cache.enabled():
            command(**arguments)

    return run


_GROUPS = [module.app for module in (train, score, recommend, serve, versions, compare)]
for group in _GROUPS:
    app.add_typer(group)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib import metadata

        typer.echo(f"jmemlayer {metadata.version('jmemlayer')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


_MEMORY_SETTINGS = {
    "XLA_CLIENT_MEM_FRACTION",
    "XLA_PYTHON_CLIENT_ALLOCATOR",
    "XLA_PYTHON_CLIENT_MEM_FRACTION",
    "XLA_PYTHON_CLIENT_PREALLOCATE",
}


def _repeat_lost_signal(unraisable: Any) -> None:
    """Python drops an exit that a signal raises inside a finalizer, or a callback such as JAX's."""
    number = {SystemExit: signal.SIGTERM, KeyboardInterrupt: signal.SIGINT}.get(unraisable.exc_type)
    if number is None:
        sys.__unraisablehook__(unraisable)
    else:
        threading.Timer(0.01, os.kill, (os.getpid(), number)).start()


def main() -> None:
    # JAX would take three quarters of a GPU at once, so that no second command could start on it.
    if not _MEMORY_SETTINGS & os.environ.keys():
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    # As for Ctrl-C, unwinding removes a half-written run.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    sys.unraisablehook = _repeat_lost_signal
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # As the files that are read, in any locale.
    atexit.register(gc.freeze)  # The last collection would spend most of a second on JAX.
    for command in (command for group in _GROUPS for command in group.registered_commands):
        command.callback = command.callback and _in_own_process(command.callback)
    app()
