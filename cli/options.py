"""The arguments that commands share, and their one way to report an error."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from jmemlayer.cli import display

if TYPE_CHECKING:
    from jmemlayer.trainers.config import Data, Settings
    from jmemlayer.trainers.online.model import Model


def option(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, show_default=False)


@contextlib.contextmanager
def one_line_errors(*also: type[Exception]) -> Iterator[None]:
    from jmemlayer import FormatError
    from jmemlayer.storage.paths import RemotePathError
    from jmemlayer.trainers.errors import InputError

    expected: tuple[type[Exception], ...] = (InputError, FormatError, RemotePathError, OSError)
    expected += (MemoryError, *also)
    try:
        yield
    except BrokenPipeError:
        raise  # Typer exits quietly, as `| head` expects.
    except expected as error:
        display.say(f"error: {' '.join(str(error).splitlines())}", display.stderr)
        raise typer.Exit(1) from None


def data_and_settings(flags: Mapping[str, Any]) -> tuple[Data, Settings]:
    """From the arguments that `train` and `compare` share, by name."""
    from jmemlayer.trainers.config import Data, Settings
    from jmemlayer.trainers.labels import parse_labels

    given = {f.name: flags[f.name] for f in dataclasses.fields(Data) if f.name in flags}
    given |= {name: tuple(flags[name] or ()) for name in ("context", "always_on")}
    given |= {name: names_in(given[name]) for name in given if name.endswith("header")}
    overrides = {name: flags[name] for name in ("capacity", "dim", "batch_size")}
    data = Data(labels=parse_labels(flags["label"] or ()), **given)
    return data, Settings.load(flags["config"], **overrides)


def names_in(header: str | None) -> tuple[str, ...]:
    """The names in the value of `--header`."""
    return tuple(name.strip() for name in header.split(",")) if header else ()


def model_class(where: str | None) -> type[Model] | None:
    from jmemlayer.trainers.online.interface import load_model

    return None if where is None else load_model(where)


Events = Annotated[
    Path,
    typer.Argument(metavar="EVENTS", help="CSV, Parquet or JSON: a file, folder or glob."),
]
ModelFile = Annotated[
    str | None, option("FILE.py:NAME", "A model of your own [the reference ranker].")
]
Run = Annotated[Path, typer.Argument(metavar="DIR", help="A run's folder or URL, or an artifact.")]
User = Annotated[str, option("COL", "The column of user IDs.")]
Item = Annotated[str, option("COL", "The column of item IDs.")]
Time = Annotated[str, option("COL", "The column of times: Unix times or dates.")]
TimeFormat = Annotated[
    str | None, option("FORMAT", "How times are written, as in '%d/%m/%Y %H:%M' [detected].")
]
Header = Annotated[str | None, option("NAMES", "For a CSV with no header, as in 'user,item,time'.")]
ItemsHeader = Annotated[str | None, option("NAMES", "The same for --items.")]
UsersHeader = Annotated[str | None, option("NAMES", "The same for --users.")]
Labels = Annotated[
    list[str] | None,
    option("SPEC", "A 0/1 column, or as in 'rating>=8'. Repeats [every event is a positive]."),
]
Context = Annotated[list[str] | None, option("COL", "A feature of the request. Repeats.")]
Items = Annotated[Path | None, option("FILE", "The catalogue, with item features.")]
ItemTime = Annotated[str | None, option("COL", "The column of --items with each item's arrival.")]
RetireTime = Annotated[str | None, option("COL", "The column of --items with each item's end.")]
AlwaysOn = Annotated[
    list[str] | None, option("COL", "An item feature that scores a cache miss. Repeats.")
]
Users = Annotated[Path | None, option("FILE", "User features.")]
Capacity = Annotated[int | None, option("N", "Item cache rows [as many as it needs].")]
Dim = Annotated[int | None, option("N", "Width of a cached row [32].")]
BatchSize = Annotated[int | None, option("N", "Events a step [256].")]
Config = Annotated[Path | None, option("FILE.toml", "Settings. Flags override it.")]
