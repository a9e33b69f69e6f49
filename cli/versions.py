"""The `rollback` and `release` commands."""

import json
from datetime import timedelta
from pathlib import Path
from typing import Annotated

import typer

from jmemlayer.cli import display
from jmemlayer.cli.options import one_line_errors, option

app = typer.Typer()

Run = Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder or URL.")]


@app.command()
def rollback(
    run: Run,
    to: Annotated[
        str | None,
        option("VERSION", "As `inspect` lists it, or a snapshot's number [the previous one]."),
    ] = None,
) -> None:
    """Put a run's predictors on an earlier snapshot, and hold them there until `release`."""
    from jmemlayer.serving.inspection import describe_snapshot
    from jmemlayer.serving.streaming import versions

    with one_line_errors(ValueError):
        shown = describe_snapshot(versions.rollback(run, to))
    age = timedelta(seconds=round(max(0, shown["age_seconds"])))
    display.say(f"Rolled back to version {shown['version']}, taken {age} ago: {shown['path']}")
    if metrics := shown.get("metrics"):
        display.say(f"Its metrics: {json.dumps(metrics)}")
    display.say("Predictors stay on it until `jmemlayer release`. Repeat this to go further back.")


@app.command()
def release(run: Run) -> None:
    """End a rollback, so that predictors follow the run's newest model again."""
    from jmemlayer.serving.streaming import versions

    with one_line_errors():
        held = versions.release(run)
    display.say(
        "Released: predictors follow the newest model." if held else "It was not rolled back."
    )
