"""Loads a user's model, and turns each way of breaking the interface into a plain error."""

import contextlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from jmemlayer.trainers.errors import InputError
from jmemlayer.trainers.online.model import Model

_SIGNATURES = {
    "__init__": ("setup", "rngs"),
    "embed_items": ("features",),
    "embed_users": ("features",),
    "logits": ("user", "item"),
    "search_vectors": ("item",),
    "search_queries": ("user",),
    "loss": ("user", "item", "labels", "key"),
    "optimizer": ("settings",),
}
_REQUIRED = ("__init__", "embed_items", "logits")
_SYSTEM_TABLES = ("item_memory", "user_memory", "item_index", "item_activity", "user_activity")
_SEARCH = ("search_vectors", "search_queries")  # Both or neither.
_LIBRARIES = {"jmemlayer", "jax", "jaxlib", "flax", "optax", "numpy", *sys.stdlib_module_names}


class ModelError(InputError):
    """A model does not keep to the interface of `Model`. The message shows the fix."""


def load_model(where: str) -> type[Model]:
    """The class that `FILE.py:NAME` names. The file may import its neighbours."""
    file, _, name = where.rpartition(":")
    path = Path(file).resolve()
    if path.suffix != ".py" or not name.isidentifier():
        raise ModelError(f"--model must be FILE.py:NAME, as in ranker.py:Ranker, not {where!r}")
    if not path.is_file():
        raise ModelError(f"{file}: no such file")
    # Under a name of our own, so that a file called `json.py` does not replace that module.
    spec = importlib.util.spec_from_file_location(f"jmemlayer_model_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))
    with explaining(f"importing {file}"):
        spec.loader.exec_module(module)
    if not hasattr(module, name):
        models = [key for key, value in vars(module).items() if _is_model(value)]
        raise ModelError(f"{file} does not define {name}; its models are {models}")
    return getattr(module, name)


def check_class(model: Any) -> None:
    """The checks that need no data, and so come before any is read."""
    if isinstance(model, Model):
        raise ModelError(f"pass the class {type(model).__name__} itself, and not an instance of it")
    if not _is_model(model):
        name = getattr(model, "__name__", "Ranker")
        raise ModelError(
            f"{name} must be a subclass of jmemlayer.trainers.Model, as in `class {name}(Model):`."
            " It can hold any NNX module, and a Linen one through flax.nnx.bridge.ToNNX."
        )
    searches = any(defines(model, method) for method in _SEARCH)
    for method, parameters in _SIGNATURES.items():
        wanted = f"`def {method}(self, {', '.join(parameters)}):`"
        if method in _REQUIRED + _SEARCH * searches and not defines(model, method):
            raise ModelError(f"{model.__name__} lacks a method: add {wanted}")
        try:
            inspect.signature(getattr(model, method)).bind(None, *parameters)
        except TypeError:
            raise ModelError(f"{model.__name__}.{method} must be declared as {wanted}") from None


def check_instance(model: Model) -> None:
    for name in (*_SYSTEM_TABLES, *_SIGNATURES):
        if name in vars(model):
            raise ModelError(
                f"{type(model).__name__} sets self.{name}, a name that the system uses: rename it."
                " The system makes the caches, and hands their rows to `logits`."
            )


def defines(model: type[Model], method: str) -> bool:
    return getattr(model, method) is not getattr(Model, method)


@contextlib.contextmanager
def explaining(doing: str, advice: str = "") -> Iterator[None]:
    """Reports an error in a user's code with the line of theirs that raised it."""
    try:
        yield
    except ModelError, MemoryError:
        raise
    except Exception as error:
        theirs = [
            f"{frame.f_code.co_filename}, line {line}: "
            for frame, line in traceback.walk_tb(error.__traceback__)
            if frame.f_globals.get("__name__", "jax").partition(".")[0] not in _LIBRARIES
        ]
        cause = " ".join(str(error).split())[:500]
        message = f"{''.join(theirs[-1:])}{doing} raised {type(error).__name__}: {cause} {advice}"
        raise ModelError(message.strip()) from error


def expect_array(what: str, result: Any, shape: tuple[Any, ...], meaning: str) -> jax.Array:
    """`result` in float32, if it is an array of floats of this `shape`."""
    is_array = isinstance(result, jax.Array)
    if is_array and result.shape == shape and jnp.issubdtype(result.dtype, jnp.floating):
        return result.astype(jnp.float32)
    found = f"{result.dtype}{list(result.shape)}" if is_array else f"a {type(result).__name__}"
    raise ModelError(f"{what} must return floats of shape {list(shape)}, not {found}. {meaning}")


def _is_model(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, Model) and value is not Model
