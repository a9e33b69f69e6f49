"""The `score` command."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from jmemlayer.cli import options
from jmemlayer.cli.options import one_line_errors

app = typer.Typer()


@app.command()
def score(
    run: options.Run,
    pairs: Annotated[Path, typer.Argument(metavar="PAIRS", help="A file with the log's columns.")],
    time_format: options.TimeFormat = None,
    header: options.Header = None,
) -> None:
    """Score user-item pairs, as CSV on standard output, in input order."""
    from jmemlayer.trainers.pairs import score_pairs

    with one_line_errors():
        names = options.names_in(header)
        score_pairs(run, pairs, sys.stdout, header=names, time_format=time_format)
        sys.stdout.flush()
