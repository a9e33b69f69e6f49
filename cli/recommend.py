"""The `recommend` command."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from jmemlayer.cli import options
from jmemlayer.cli.options import one_line_errors, option

app = typer.Typer()


@app.command()
def recommend(
    run: options.Run,
    users: Annotated[
        Path, typer.Argument(metavar="USERS", help="A file with the user column, and any context.")
    ],
    top: Annotated[int, option("K", "Items for each user, up to 1,024 [10].")] = 10,
    by: Annotated[str | None, option("LABEL", "The label that ranks [the first].")] = None,
    exclude: Annotated[
        Path | None, option("FILE", "User-item pairs to leave out, such as past events.")
    ] = None,
    time_format: options.TimeFormat = None,
    header: options.Header = None,
) -> None:
    """Recommend the best items to each user, as CSV on standard output, in input order."""
    from jmemlayer.trainers.top_items import recommend_to_users

    with one_line_errors():
        names = options.names_in(header)
        recommend_to_users(
            run, users, sys.stdout, top, by, exclude, header=names, time_format=time_format
        )
        sys.stdout.flush()
