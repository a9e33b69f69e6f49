"""The `serve` and `inspect` commands."""

import typer

app = typer.Typer()
