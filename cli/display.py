"""Progress bars and tables. Users' text is never read as markup."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from rich import box, progress
from rich.console import Console
from rich.table import Table

if TYPE_CHECKING:
    from jmemlayer.trainers.train import Progress, Result

stdout = Console(markup=False, emoji=False, highlight=False)
stderr = Console(markup=False, emoji=False, highlight=False, stderr=True)


def say(line: str, console: Console = stdout) -> None:
    console.print(line, soft_wrap=True)


@contextlib.contextmanager
def progress_bar() -> Iterator[Progress]:
    """One bar on standard error, for the stage under way. Off a terminal, a line a stage."""
    bar = progress.Progress(
        "{task.description}",
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        console=stderr,
        transient=True,
        disable=not stderr.is_terminal,
        refresh_per_second=4,
    )
    tasks: dict[str, progress.TaskID] = {}

    def advance(stage: str, done: int, total: int | None) -> None:
        if stage not in tasks:
            for task in bar.task_ids:
                bar.remove_task(task)
            tasks[stage] = bar.add_task(stage, total=total)
            if bar.disable and stage != "Reading":
                say(f"{stage}...", stderr)
        bar.advance(tasks[stage], done)

    with bar, _showing_log():
        yield advance


@contextlib.contextmanager
def _showing_log() -> Iterator[None]:
    """Prints what the library logs, above the bar."""

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            kind = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
            say(f"{time.strftime('%X')} {kind}{record.getMessage()}", stderr)

    logger, handler = logging.getLogger("jmemlayer"), Handler()
    before = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(before[0])
        logger.propagate = before[1]


def show_table(header: Sequence[str], rows: Iterable[Iterable[Any]]) -> None:
    table = Table(box=box.SIMPLE_HEAD)
    for name in header:
        table.add_column(name, justify="right", overflow="fold")
    for row in rows:
        table.add_row(*map(_cell, row))
    stdout.print(table)


def show_result(result: Result, whole: bool = False) -> None:
    """`whole` says that the figures cover all the events."""
    metrics, span = result.metrics, "all of them" if whole else "the second half"
    say(
        f"Trained on {metrics['events']:,} events. Over {span}, coverage is "
        f"{metrics['coverage']:.2%} and the cache's hit rate {metrics['hit_rate']:.2%}."
    )
    keys = ("rate", "train_ne", "served_ne", "gap_percent")
    show_table(
        ["label", "rate", "training NE", "served NE", "gap %"],
        ([name, *map(figures.get, keys)] for name, figures in metrics["labels"].items()),
    )
    for note in result.notes:
        say(f"note: {note}", stderr)


def _cell(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "-" if value is None else f"{value:.4f}" if isinstance(value, float) else str(value)
