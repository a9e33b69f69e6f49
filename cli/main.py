"""The `jmemlayer` command. Each command imports what it needs, so that `--help` is quick."""

import atexit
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


def _starting_quickly(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        # Imports and tracing make many objects and little garbage. But a process that runs for
        # long must collect often, since a little garbage may hold on to large arrays.
        if command is not serve.serve and not arguments.get("follow"):
            gc.set_threshold(100_000)
        from jmemlayer.jax_internals import program_cache

        with program_cache.enabled():
            command(**arguments)

    return run


for module in train, score, recommend, serve, versions, compare:
    for command in module.app.registered_commands:
        assert command.callback
        command.callback = _starting_quickly(command.callback)
    app.add_typer(module.app)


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
    app()
