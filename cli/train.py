"""The `demo` and `train` commands."""

import signal
import statistics
from pathlib import Path
from typing import Annotated

import typer

from jmemlayer.cli import display, options
from jmemlayer.cli.compare import show_comparison
from jmemlayer.cli.options import one_line_errors, option

app = typer.Typer()


@app.command()
def demo(
    out: Annotated[Path | None, option("DIR", "Keep the run in this folder.")] = None,
) -> None:
    """Train, score, compare and serve live, on a synthetic feed. It needs no files."""
    from jmemlayer.trainers.demo.tour import run_demo

    display.say("The data is synthetic: a generated feed with arriving items, authors and drift.")
    with one_line_errors(), display.progress_bar() as progress:
        shown = run_demo(out, progress)
    display.show_result(shown.result, whole=True)
    display.say("One request. Brand-new items miss the cache, and are scored from their author:")
    display.show_table(list(shown.candidates[0]), (row.values() for row in shown.candidates))
    show_comparison(shown.comparison.records)
    display.say("Live: a trainer follows a growing catalogue, and another process serves it.")
    display.show_table(list(shown.arrivals[0]), (row.values() for row in shown.arrivals))
    seconds = [row["seconds"] for row in shown.arrivals]
    display.say(
        "Time to serve, from a new line in the catalogue's file to a cache hit: "
        f"median {statistics.median(seconds):.2f} s, worst {max(seconds):.2f} s."
    )
    display.say(f"The report is {shown.report}.")
    if out:
        display.say(f"The run is in {out}.")


@app.command()
def train(
    events: options.Events,
    user: options.User,
    item: options.Item,
    time: options.Time,
    out: Annotated[str, option("DIR", "A folder or URL: new, empty or an unfinished run's.")],
    label: options.Labels = None,
    model: options.ModelFile = None,
    context: options.Context = None,
    items: options.Items = None,
    item_time: options.ItemTime = None,
    retire_time: options.RetireTime = None,
    always_on: options.AlwaysOn = None,
    users: options.Users = None,
    time_format: options.TimeFormat = None,
    header: options.Header = None,
    items_header: options.ItemsHeader = None,
    users_header: options.UsersHeader = None,
    capacity: options.Capacity = None,
    dim: options.Dim = None,
    batch_size: options.BatchSize = None,
    config: options.Config = None,
    follow: Annotated[
        bool, typer.Option("--follow", help="Read events and items as they grow, until stopped.")
    ] = False,
    start_from: Annotated[
        str | None, typer.Option("--from", metavar="DIR", help="Go on from a run or checkpoint.")
    ] = None,
    stream: Annotated[
        str | None, option("URL", "redis://... or a folder for deltas [DIR/log].")
    ] = None,
    devices: Annotated[int | None, option("N", "Local devices to use [all].")] = None,
    coordinator: Annotated[str | None, option("HOST:PORT", "The address of process 0.")] = None,
    num_processes: Annotated[int | None, option("N", "Processes in the job.")] = None,
    process_id: Annotated[int | None, option("N", "This one's number, from 0.")] = None,
) -> None:
    """Train a model on a log, and publish it as it goes.

    The same command resumes a run that was stopped or killed.
    """
    flags = dict(locals())
    from jmemlayer.serving import RunInUseError
    from jmemlayer.storage import processes
    from jmemlayer.trainers.online import cluster

    with one_line_errors(RunInUseError), display.progress_bar() as progress:
        data, settings = options.data_and_settings(flags)
        cluster.join(coordinator, num_processes, process_id)  # Before anything starts JAX.
        from jmemlayer.trainers.train import Interrupted
        from jmemlayer.trainers.train import train as run_training

        stopped_by: int = signal.SIGTERM  # If it was another process that got the signal.
        try:
            result = run_training(
                data,
                settings,
                out,
                progress,
                model=options.model_class(model),
                start_from=start_from,
                stream=stream,
                devices=devices,
            )
        except Interrupted as interruption:
            result, stopped_by = interruption.result, interruption.signal
    finished, trained = result.metrics["finished"], result.metrics["events"]
    if processes.is_first():
        if finished or follow:
            display.show_result(result, whole=follow)
        saved = f"Saved in {out} after {trained:,} events. The same command resumes."
        display.say(f"The run is in {out}." if finished else saved)
    if not (finished or follow):  # A followed run has no other way to end, so it has not failed.
        raise typer.Exit(128 + stopped_by)
