"""The `demo` and `train` commands."""

from pathlib import Path
from typing import Annotated

import typer

from jmemlayer.cli import display, options
from jmemlayer.cli.options import one_line_errors, option

app = typer.Typer()


@app.command()
def demo(
    out: Annotated[Path | None, option("DIR", "Keep the run in this folder.")] = None,
) -> None:
    """Train, publish and score on a synthetic feed. It needs no files."""
    from jmemlayer.trainers.demo import run_demo

    display.say("The data is synthetic: a generated feed with arriving items, authors and drift.")
    with one_line_errors(), display.progress_bar() as progress:
        shown = run_demo(out, progress)
    display.show_result(shown.result)
    display.say("One request. Brand-new items miss the cache, and are scored from their author:")
    display.show_table(list(shown.candidates[0]), (row.values() for row in shown.candidates))
    if out:
        display.say(f"The run is in {out}.")


@app.command()
def train(
    events: options.Events,
    user: options.User,
    item: options.Item,
    time: options.Time,
    label: options.Labels,
    out: Annotated[Path, option("DIR", "A new or empty folder for the run.")],
    context: options.Context = None,
    items: options.Items = None,
    item_time: options.ItemTime = None,
    always_on: options.AlwaysOn = None,
    users: options.Users = None,
    capacity: options.Capacity = None,
    dim: options.Dim = None,
    batch_size: options.BatchSize = None,
    config: options.Config = None,
) -> None:
    """Train the reference ranker on a log, in time order, and publish it."""
    from jmemlayer.trainers.config import Data, Settings
    from jmemlayer.trainers.labels import parse_labels
    from jmemlayer.trainers.train import train as run_training

    with one_line_errors(), display.progress_bar() as progress:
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
            item_time=item_time,
        )
        settings = Settings.load(config, capacity=capacity, dim=dim, batch_size=batch_size)
        result = run_training(data, settings, out, progress)
    display.show_result(result)
    display.say(f"The run is in {out}.")
