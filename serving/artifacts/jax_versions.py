"""Lets every supported jax run the functions that any other exported."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator

import jax
from jax import export

from jmemlayer.jax_internals import exporting
from jmemlayer.storage.folders import FormatError
from jmemlayer.storage.paths import Location

OLDEST_STABLEHLO = "1.17.0"  # Every supported jax can read it.


def serialize(function: export.Exported) -> bytes:
    """`jax.export` alone writes StableHLO that a jax more than four weeks older cannot read."""
    try:
        older = exporting.in_stablehlo_version(function.mlir_module_serialized, OLDEST_STABLEHLO)
        function = dataclasses.replace(function, mlir_module_serialized=older)
    except jax.errors.JaxRuntimeError as error:
        logging.getLogger("jmemlayer").warning(
            "the model uses an operation that an older jax lacks, so serve it with jax %s: %s",
            jax.__version__,
            error,
        )
    return bytes(function.serialize())


def deserialize(data: bytes) -> export.Exported:
    function = export.deserialize(bytearray(data))
    exporting.check_readable(function.mlir_module_serialized)
    return function


@contextlib.contextmanager
def naming_both(path: Location, published_with: str | None) -> Iterator[None]:
    """If another jax published `path`, turns a failure to run it into an error that names both."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        if published_with == jax.__version__:
            raise
        theirs = f"jax {published_with}" if published_with else "a jax that it does not record"
        cause = str(error).partition("\n")[0][:200]
        raise FormatError(
            f"{path} was published with {theirs}, and jax {jax.__version__} cannot run it"
            f" ({cause}). Serve it with the jax that published it, or publish it again."
        ) from error
