"""The `jmemlayer` command. Each command imports what it needs, so that `--help` is quick."""

import contextlib
import io
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from jmemlayer.cli import display

app = typer.Typer(
    help="Train a ranker with a memory layer on an event log, publish it and score with it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _option(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, show_default=False)


@contextlib.contextmanager
def _one_line_errors() -> Iterator[None]:
    from jmemlayer import FormatError
    from jmemlayer.trainers.errors import InputError

    try:
        yield
    except BrokenPipeError:
        raise  # Typer exits quietly, as `| head` expects.
    except (InputError, FormatError, OSError, MemoryError) as error:
        display.say(f"error: {' '.join(str(error).splitlines())}", display.stderr)
        raise typer.Exit(1) from None


@app.command()
def demo(
    out: Annotated[Path | None, _option("DIR", "Keep the run in this folder.")] = None,
) -> None:
    """Train, publish and score on a synthetic feed. It needs no files."""
    from jmemlayer.trainers.demo import run_demo

    display.say("The data is synthetic: a generated feed with arriving items, authors and drift.")
    with _one_line_errors(), display.progress_bar() as progress:
        shown = run_demo(out, progress)
    display.show_result(shown.result)
    display.say("One request. Brand-new items miss the cache, and are scored from their author:")
    display.show_table(list(shown.candidates[0]), (row.values() for row in shown.candidates))
    if out:
        display.say(f"The run is in {out}.")


@app.command()
def train(
    events: Annotated[
        Path,
        typer.Argument(
            metavar="EVENTS", help="CSV, Parquet or JSON Lines: a file, folder or glob."
        ),
    ],
    user: Annotated[str, _option("COL", "The column of user IDs.")],
    item: Annotated[str, _option("COL", "The column of item IDs.")],
    time: Annotated[str, _option("COL", "The column of times: Unix or ISO 8601.")],
    label: Annotated[list[str], _option("SPEC", "A 0/1 column, or as in 'rating>=8'. Repeats.")],
    out: Annotated[Path, _option("DIR", "A new or empty folder for the run.")],
    context: Annotated[
        list[str] | None, _option("COL", "A feature of the request. Repeats.")
    ] = None,
    items: Annotated[Path | None, _option("FILE", "The catalogue, with item features.")] = None,
    always_on: Annotated[
        list[str] | None, _option("COL", "An item feature that scores a cache miss. Repeats.")
    ] = None,
    users: Annotated[Path | None, _option("FILE", "User features.")] = None,
    capacity: Annotated[int | None, _option("N", "Item cache rows [twice the items].")] = None,
    dim: Annotated[int | None, _option("N", "Width of a cached row [32].")] = None,
    batch_size: Annotated[int | None, _option("N", "Events a step [256].")] = None,
    config: Annotated[Path | None, _option("FILE.toml", "Settings. Flags override it.")] = None,
) -> None:
    """Train the reference ranker on a log, in time order, and publish it."""
    from jmemlayer.trainers.config import Data, Settings
    from jmemlayer.trainers.labels import parse_labels
    from jmemlayer.trainers.train import train as run_training

    with _one_line_errors(), display.progress_bar() as progress:
        data = Data(
            events,
            user,
            item,
            time,
            parse_labels(label),
            context=tuple(context or ()),
            always_on=tuple(always_on or ()),
            items=items,
            users=users,
        )
        settings = Settings.load(config, capacity=capacity, dim=dim, batch_size=batch_size)
        result = run_training(data, settings, out, progress)
    display.show_result(result)
    display.say(f"The run is in {out}.")


@app.command()
def score(
    run: Annotated[Path, typer.Argument(metavar="DIR", help="A run's folder, or an artifact.")],
    pairs: Annotated[Path, typer.Argument(metavar="PAIRS", help="A file with the log's columns.")],
) -> None:
    """Score user-item pairs, as CSV on standard output, in input order."""
    from jmemlayer.trainers.pairs import score_pairs

    with _one_line_errors():
        score_pairs(run, pairs, sys.stdout)
        sys.stdout.flush()


def main() -> None:
    # As for Ctrl-C, unwinding removes a half-written run.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # As the files that are read, in any locale.
    app()
