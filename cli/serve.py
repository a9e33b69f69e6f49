"""The `serve`, `inspect` and `export` commands."""

from pathlib import Path
from typing import Annotated

import typer

from jmemlayer.cli import display, options
from jmemlayer.cli.options import one_line_errors

app = typer.Typer()

Stream = Annotated[
    str | None, options.option("URL", "The delta log, if it is not where the snapshots say.")
]


@app.command()
def serve(
    run: options.Run,
    host: Annotated[str, typer.Option(help="Any but loopback needs a token.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(metavar="N", help="0 picks a free one.")] = 8000,
    workers: Annotated[
        int, typer.Option(metavar="N", help="Processes, each with its own copy of the model.")
    ] = 1,
    token_file: Annotated[
        Path | None, options.option("FILE", "Holds the token, in place of JMEMLAYER_TOKEN.")
    ] = None,
    stream: Stream = None,
    mesh: Annotated[bool, typer.Option("--mesh", help="Shard over this host's devices.")] = False,
    shard: Annotated[str | None, options.option("I/N", "Be row shard I of N, from 0.")] = None,
    shard_url: Annotated[
        list[str] | None, options.option("URL", "Be the front of these shards. Repeats, in order.")
    ] = None,
    table: Annotated[
        list[str] | None, options.option("NAME", "A table on the shards [the caches]. Repeats.")
    ] = None,
    shard_deadline: Annotated[
        float, typer.Option(metavar="SECONDS", help="After this, a shard's items are misses.")
    ] = 0.25,
    max_body_mib: Annotated[int, typer.Option(metavar="N", help="The largest request.")] = 64,
    max_queue: Annotated[int, typer.Option(metavar="N", help="Requests that may wait.")] = 256,
    drain_seconds: Annotated[
        int, typer.Option(metavar="N", help="How long it still answers after SIGTERM.")
    ] = 1,
) -> None:
    """Rank and recommend over HTTP (the Open Inference Protocol), following the run's deltas."""
    from jmemlayer.serving import server
    from jmemlayer.serving.server.options import parse_shard, read_token
    from jmemlayer.serving.server.process import log_to_stderr

    log_to_stderr()
    with one_line_errors(server.OptionError, ModuleNotFoundError):
        settings = server.Options(
            host=host,
            port=port,
            token=read_token(token_file),
            stream=stream,
            mesh=mesh,
            shard=None if shard is None else parse_shard(shard),
            shard_urls=shard_url or (),
            tables=table or (),
            shard_deadline=shard_deadline,
            max_body_mib=max_body_mib,
            max_queue=max_queue,
            drain_seconds=drain_seconds,
            workers=workers,
        )
        server.serve(run, settings)


@app.command()
def inspect(
    run: options.Run,
    id: Annotated[str | None, options.option("ID", "Show what each table stores for it.")] = None,
    stream: Stream = None,
) -> None:
    """Show a run's trainer, history, sizes, occupancy and lag, as JSON."""
    from jmemlayer.serving.inspection import inspect
    from jmemlayer.storage import paths
    from jmemlayer.trainers.online import checkpoints
    from jmemlayer.trainers.online.run_folder import RunFolder

    with one_line_errors(ValueError, ModuleNotFoundError):
        report, folder = inspect(run, id, stream), RunFolder(paths.locate(run))
        display.stdout.print_json(data=report | {"checkpoints": checkpoints.history(folder)})


@app.command()
def export(
    run: options.Run,
    out: Annotated[Path, options.option("DIR", "A new folder, such as models/ranker/1.")],
) -> None:
    """Write the newest snapshot as a SavedModel, for TensorFlow Serving."""
    from jmemlayer.serving.saved_model import export_saved_model

    with one_line_errors(ModuleNotFoundError):
        export_saved_model(run, out)
