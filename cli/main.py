"""The `jmemlayer` command. Each command imports what it needs, so that `--help` is quick."""

import atexit
import gc
import io
import os
import signal
import sys

import typer

from jmemlayer.cli import compare, recommend, score, serve, train, versions

app = typer.Typer(
    help="Train a ranker with a memory layer on an event log, publish it and score with it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for commands in train, score, recommend, serve, versions, compare:
    app.add_typer(commands.app)

_MEMORY_SETTINGS = {
    "XLA_CLIENT_MEM_FRACTION",
    "XLA_PYTHON_CLIENT_ALLOCATOR",
    "XLA_PYTHON_CLIENT_MEM_FRACTION",
    "XLA_PYTHON_CLIENT_PREALLOCATE",
}


def main() -> None:
    # JAX would take three quarters of a GPU at once, so that no second command could start on it.
    if not _MEMORY_SETTINGS & os.environ.keys():
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    # As for Ctrl-C, unwinding removes a half-written run.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # As the files that are read, in any locale.
    atexit.register(gc.freeze)  # The last collection would spend most of a second on JAX.
    app()
