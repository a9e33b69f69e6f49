"""Lets a command skip tracing and lowering, which JAX must do before it can find a cached program.

A result is stored under its *identity*: a value whose `repr` says all that decides it, apart from
this package's source, the libraries' versions, JAX's settings and the devices. That holds only in
a process where no other code can have changed ours, so only the command turns this cache on.
"""

import contextlib
import contextvars
import copyreg
import dataclasses
import functools
import os
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax._src import compilation_cache
from jax._src.layout import AutoLayout
from jax._src.lib import xla_client
from jax.experimental import serialize_executable

from jmemlayer.jax_internals import program_cache, sources

# In a checkout, these are apart.
_PACKAGES = [f"jmemlayer{name}" for name in ("", ".pallas_kernels", ".serving", ".trainers")]
_LIBRARIES = ("jaxlib", "flax", "optax", "numpy", "numba", "llvmlite")

type _Call = tuple[Callable[..., Any], tuple[Any, ...]]

_code: str | None = None  # A digest of the code that runs, while the cache is on.
_needed = contextvars.ContextVar[dict[_Call, None] | None]("needed", default=None)


@dataclasses.dataclass(frozen=True, eq=False)
class Identified:
    """A function, with the identity of whatever is traced from it."""

    function: Callable[..., Any]
    identity: Any

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)


@contextlib.contextmanager
def enabled() -> Iterator[None]:
    """Turns the cache on."""
    global _code
    _code = sources.digest(_PACKAGES, _LIBRARIES)
    # An array's type names this object. JAX would unpickle a copy, and then tell the types apart.
    copyreg.pickle(type(AutoLayout), lambda _: (_auto_layout, ()))
    try:
        yield
    finally:
        _code = None


def is_on() -> bool:
    return _code is not None and jax.process_count() == 1 and jax.default_backend() == "cpu"


def needs(function: Callable[..., Any], *arguments: Any) -> None:
    """Notes a call, such as one that loads a kernel, without which a stored result cannot run."""
    if (needed := _needed.get()) is not None:
        needed[function, arguments] = None


def remembered[T](identity: Any, make: Callable[[], T]) -> T:
    """What `make` returns, which must suit `pickle`. With no `identity`, it is always made."""
    return _remembered(identity, make, lambda value: value)


def compiled(identity: Any, function: Any, *arguments: Any) -> Any:
    """A jitted `function`, compiled for `arguments` or their types. It takes no static ones."""
    leaves, structure = jax.tree.flatten(arguments)
    types = [(jax.typeof(leaf), getattr(leaf, "sharding", None)) for leaf in leaves]
    return _compiling(identity and (identity, structure, types), lambda: function.lower(*arguments))


class Program:
    """A jitted function, which a command need not trace if it has run the same one before.

    Args:
        function: Takes `states` arguments whose types never change, then `constants` that are
            static, and then arrays.
        identity: All that decides it beside its name, or None if that is not known. The default
            suits a function of this package that closes over nothing.
        states, constants: How many there are.
        options: For `jax.jit`.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        identity: Any = True,
        states: int = 0,
        constants: int = 0,
        **options: Any,
    ) -> None:
        self._start, self._stop = states, states + constants
        self.jitted = jax.jit(function, static_argnums=range(self._start, self._stop), **options)
        self._identity = identity and (identity, function.__module__, function.__name__)
        self._compiled: dict[Any, Any] = {}

    def __call__(self, *arguments: Any) -> Any:
        if not (self._identity and is_on()):
            return self.jitted(*arguments)
        constants, arrays = arguments[self._start : self._stop], arguments[self._stop :]
        leaves, structure = jax.tree.flatten(arrays)
        if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            return self.jitted(*arguments)
        types = [(x.shape, x.dtype, getattr(x, "sharding", None)) for x in leaves]
        key = jax.default_device.value, constants, structure, *types
        if key not in self._compiled:
            lower = functools.partial(self.jitted.lower, *arguments)
            self._compiled[key] = _compiling((self._identity, key), lower)
        return self._compiled[key](*arguments[: self._start], *arrays)


def _compiling(identity: Any, lower: Callable[[], jax.stages.Lowered]) -> Any:
    """Compiles what `lower` returns. The `identity` must cover the types of its arguments."""
    needed: dict[_Call, None] = {}

    def make() -> jax.stages.Compiled:
        token = _needed.set(needed)
        try:
            lowered = lower()
        finally:
            _needed.reset(token)
        program_cache.last_key.set(None)
        return lowered.compile()

    def recipe(program: Any) -> _Repeated | None:
        key, unloaded = program_cache.last_key.get(), program._executable._unloaded_executable
        loaded, (device, *others) = unloaded.xla_executable, unloaded.device_list
        if key is None or others or unloaded.host_callbacks:
            return None
        # XLA cannot save a program that it has loaded, so this names the copy in JAX's cache.
        place = device.platform, device.id
        unloaded.xla_executable = _Repeated((_fetch, (key, *place)))
        try:
            serialized = serialize_executable.serialize(program)
        finally:
            unloaded.xla_executable = loaded
        return _Repeated((_load, ([*map(_Repeated, needed)], serialized, *place)))

    with program_cache.enabled():
        return _remembered(identity, make, recipe)


def _remembered[T](identity: Any, make: Callable[[], T], storable: Callable[[T], Any]) -> T:
    if not (identity and is_on() and (store := program_cache.store())):
        return make()
    devices = jax.devices()
    hardware = xla_client.get_topology_for_devices(devices).fingerprint()
    setting = _code, hardware, devices[0].client.platform_version, os.environ.get("XLA_FLAGS")
    key = program_cache.key_of([repr((setting, identity)).encode()])
    if stored := store.get(key):
        with contextlib.suppress(_EvictedError):
            return pickle.loads(stored)
    if (kept := storable(value := make())) is not None:
        store.put(key, pickle.dumps(kept))
    return value


class _EvictedError(Exception):
    pass


@dataclasses.dataclass
class _Repeated:
    """A call, whose result takes its place when it is unpickled."""

    call: _Call

    def __reduce__(self) -> _Call:
        return self.call


def _auto_layout() -> Any:
    return AutoLayout


def _devices(platform: str, number: int) -> Any:
    return xla_client.DeviceList(tuple(d for d in jax.devices(platform) if d.id == number))


def _fetch(key: str, *place: Any) -> Any:
    devices = _devices(*place)
    program, _ = compilation_cache.get_executable_and_time(key, None, devices[0].client, devices)
    if program is None:
        raise _EvictedError
    return program


def _load(_needed: Any, serialized: tuple[Any, Any, Any], *place: Any) -> jax.stages.Compiled:
    devices = _devices(*place)
    return serialize_executable.deserialize_and_load(
        *serialized, backend=devices[0].client, execution_devices=devices
    )
