"""The `compare` command."""

from pathlib import Path
from typing import Annotated, Any

import typer

from jmemlayer.cli import display, options
from jmemlayer.cli.options import one_line_errors, option

app = typer.Typer()


def _seconds(text: str) -> Any:
    return option("SECONDS", text)


@app.command()
def compare(
    events: options.Events,
    user: options.User,
    item: options.Item,
    time: options.Time,
    out: Annotated[Path, option("DIR", "The folder for compare.json and report.html.")],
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
    ablations: Annotated[
        bool, typer.Option("--ablations", help="Also change one part at a time.")
    ] = False,
    serving_delay: Annotated[float | None, _seconds("From a write until it is served [1].")] = None,
    pool_interval: Annotated[float | None, _seconds("The longest wait for a batch [300].")] = None,
    rebuild_interval: Annotated[
        float | None, _seconds("Between rebuilds of the conventional cache [3600].")
    ] = None,
    checkpoint_age: Annotated[float | None, _seconds("Of a rebuild's checkpoint [3600].")] = None,
    feature_delay: Annotated[float | None, _seconds("Of a rebuild's features [7200].")] = None,
    new_item_interval: Annotated[
        float | None, _seconds("Between additions to the conventional cache [300].")
    ] = None,
) -> None:
    """Replay a log in event time, and report what the memory layer gains."""
    flags = dict(locals())
    from jmemlayer.trainers.replay import compare as replay
    from jmemlayer.trainers.replay.delays import Delays

    with one_line_errors(), display.progress_bar() as progress:
        data, settings = options.data_and_settings(flags)
        delays, chosen = Delays.given(flags), options.model_class(model)
        result = replay.compare(
            data, settings, out, progress, model=chosen, delays=delays, ablations=ablations
        )
    show_comparison(result.records)
    for note in result.notes:
        display.say(f"note: {note}", display.stderr)
    display.say(f"The report is {out / replay.REPORT}.")


def show_comparison(records: dict[str, Any]) -> None:
    """Prints the main tables, and then what they mean."""
    from jmemlayer.trainers.replay import tables, verdict
    from jmemlayer.trainers.replay.systems import MEMORY_LAYER

    ours = records[MEMORY_LAYER]
    display.say(f"Replayed {ours['events']:,} events. The figures cover the second half.")
    display.show_table(*tables.cache_table(records))
    if "labels" not in ours:
        display.show_table(*tables.list_table(records))
        display.show_table(*tables.age_table(records, "recall_at_10"))
    for label in ours.get("labels", ()):
        display.say(f"Label: {label}")
        display.show_table(*tables.label_table(records, label))
    for conclusion, evidence in verdict.findings(records):
        display.say(f"{conclusion} {evidence}\n")
