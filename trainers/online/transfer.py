"""Moves a trainer's state, as arrays by name, from a checkpoint or from another trainer."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jmemlayer.kernels.quantization import quantize_rows
from jmemlayer.layers.table_layer import table_layers
from jmemlayer.table.geometry import Geometry
from jmemlayer.trainers.data.schema import Schema
from jmemlayer.trainers.errors import InputError
from jmemlayer.trainers.online.index import INDEX, Layout
from jmemlayer.trainers.online.model import OPTIONAL
from jmemlayer.trainers.online.steps import Trainer

_GATHERED = "gathered"  # Only a live trainer has these, and it can do without.
# The index is derived, so it may be absent or of another shape, and is no reason to refuse a state.
_OPTIONAL = _GATHERED, f"model.{INDEX}."
_VECTORS, _FEATURES = (f"model.{INDEX}.arrays.{column}.value" for column in ("rows", "features"))


class Origin(NamedTuple):
    """Where a state comes from."""

    geometries: Mapping[str, Geometry]  # Of the tables, by path.
    shapes: Mapping[str, tuple[int, ...]]
    read: Callable[[Mapping[str, jax.ShapeDtypeStruct]], Mapping[str, jax.Array]]
    schema: Schema


def origin_of(trainer: Trainer) -> Origin:
    arrays, layers = named(trainer.state), table_layers(trainer.model).items()
    return Origin(
        {path: layer.spec.geometry for path, layer in layers},
        {name: array.shape for name, array in arrays.items()},
        lambda wanted: {name: arrays[name] for name in wanted},
        trainer.harness.schema,
    )


def restore(trainer: Trainer, origin: Origin) -> None:
    """Takes the whole state, onto the trainer's devices. Tables get their earlier capacities."""
    origin = _with_int8_caches(trainer, origin)
    trainer.reshape_tables(_geometries(origin))
    origin = _with_optional_variables(trainer, origin)
    known = named(trainer.state).keys()
    gone = [name for name in origin.shapes if name not in known and not name.startswith(_OPTIONAL)]
    if differing := _differing(trainer, origin) + gone:
        raise InputError(
            f"the model's variables are not those of the run's checkpoint: {_shown(differing)}."
            " Resume with the same model, or go on in a new run with --from"
        )
    _read(trainer, origin, lambda name: name in origin.shapes)


def hand_down(trainer: Trainer, origin: Origin) -> list[str]:
    """`restore` for a model that may have other columns. Returns notes on what starts afresh."""
    origin = _with_int8_caches(trainer, origin)
    trainer.reshape_tables(_geometries(origin))
    origin = _with_optional_variables(trainer, origin)
    fresh = _differing(trainer, origin)
    for path in origin.geometries:
        if any(name.startswith(_arrays_of(path)) for name in fresh):
            raise InputError(
                f"the table {path} differs: --from needs the same model, dim and labels"
            )
    # An optimizer's parts belong together, such as Adam's moments and its count of steps.
    left_out = (_GATHERED, "optimizer") if fresh else (_GATHERED,)
    _read(
        trainer,
        origin,
        lambda n: n in origin.shapes and n not in fresh and not n.startswith(left_out),
    )
    return (
        [f"These variables are new or reshaped, and start afresh: {_shown(fresh)}."]
        if fresh
        else []
    )


def named(state: Any) -> dict[str, Any]:
    """Each array by its path. A random key, such as dropout's, is given as its integers."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): (
            jax.random.key_data(array) if _is_key(array) else array
        )
        for path, array in jax.tree.leaves_with_path(state)
    }


def _with_int8_caches(trainer: Trainer, origin: Origin) -> Origin:
    """A checkpoint's caches are floats before version 3, and are quantised as they are read."""
    layers = table_layers(trainer.model).items()
    starts = [_arrays_of(path) for path, layer in layers if layer.spec.is_int8]
    pairs = [(f"{start}rows.value", f"{start}scales.value") for start in starts]
    scales_of = {r: s for r, s in pairs if r in origin.shapes and s not in origin.shapes}

    def read(wanted: Mapping[str, jax.ShapeDtypeStruct]) -> Mapping[str, jax.Array]:
        stored = {name: array for name, array in wanted.items() if name not in scales_of.values()}
        floats = {rows: wanted[rows].update(dtype="float32") for rows in scales_of}
        arrays = dict(origin.read(stored | floats))
        for rows, scales in scales_of.items():
            layouts = wanted[rows].sharding, wanted[scales].sharding
            quantize = jax.jit(quantize_rows, out_shardings=layouts)
            arrays[rows], arrays[scales] = quantize(arrays[rows])
        return arrays

    shapes = {scales: origin.shapes[rows][:1] for rows, scales in scales_of.items()}
    return origin._replace(shapes={**origin.shapes, **shapes}, read=read)


def _with_optional_variables(trainer: Trainer, origin: Origin) -> Origin:
    """Supplies zeros for the variables tagged `OPTIONAL` that the origin lacks."""
    tagged = named({"model": nnx.state(trainer.model, OPTIONAL)})
    made = {name: jnp.zeros_like(x) for name, x in tagged.items() if name not in origin.shapes}
    if made.keys() & named({"model": nnx.state(trainer.model, nnx.Param)}).keys():
        # The optimizer's state has a part for each parameter, so it starts again.
        arrays = named(trainer.state).items()
        made |= {n: x for n, x in arrays if n.startswith(("optimizer", _GATHERED))}

    def read(wanted: Mapping[str, jax.ShapeDtypeStruct]) -> Mapping[str, jax.Array]:
        stored = origin.read({name: x for name, x in wanted.items() if name not in made})
        return {**stored, **{name: made[name] for name in wanted if name in made}}

    shapes = {name: array.shape for name, array in made.items()}
    return origin._replace(shapes={**origin.shapes, **shapes}, read=read)


def _geometries(origin: Origin) -> Mapping[str, Geometry]:
    """A checkpoint has no index before version 3. The new one needs room for all that is cached."""
    cache = origin.geometries.get("item_memory")
    return {INDEX: cache, **origin.geometries} if cache else origin.geometries


def _differing(trainer: Trainer, origin: Origin) -> list[str]:
    """The trainer's arrays that `origin` lacks, or has in another shape."""
    tables, differing = tuple(map(_arrays_of, trainer.capacities)), []
    for name, array in named(trainer.state).items():
        first = int(name.startswith(tables))  # The padding of a table's shards may differ.
        if name not in origin.shapes or origin.shapes[name][first:] != array.shape[first:]:
            differing += [name] if array.size and not name.startswith(_OPTIONAL) else []
    return differing


def _read(trainer: Trainer, origin: Origin, chosen: Callable[[str], bool]) -> None:
    leaves, structure = jax.tree.flatten(trainer.state)
    generators = [jax.random.key_impl(leaf) if _is_key(leaf) else None for leaf in leaves]
    arrays = named(trainer.state)
    wanted = {
        name: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding)
        for name, array in arrays.items()
        if chosen(name)
    }
    if _VECTORS in wanted and origin.shapes[_VECTORS][1:] != wanted[_VECTORS].shape[1:]:
        del wanted[_VECTORS]  # The items stay, and get their new vectors as they are cached again.
    sources, features = _feature_sources(trainer, origin), wanted.get(_FEATURES)
    if features and sources is not None:
        wanted[_FEATURES] = features.update(
            shape=(features.shape[0], *origin.shapes[_FEATURES][1:])
        )
    arrays |= wanted
    del leaves, trainer.state  # Frees the empty tables.
    arrays |= origin.read(wanted)
    if features and sources is not None:
        rearrange = jax.jit(
            lambda old: jnp.where((sources >= 0)[:, None], old[:, sources], 0),
            out_shardings=features.sharding,
        )
        arrays[_FEATURES] = rearrange(arrays[_FEATURES])
    restored = [
        jax.random.wrap_key_data(array, impl=generator) if generator else array
        for array, generator in zip(arrays.values(), generators, strict=True)
    ]
    trainer.state = jax.tree.unflatten(structure, restored)


def _feature_sources(trainer: Trainer, origin: Origin) -> Any:
    """Where each of the index's features was, if columns or the room for IDs have changed."""
    layout = Layout.of(trainer.harness.schema)
    earlier = Layout.of(origin.schema)
    return None if earlier == layout else layout.sources(earlier)


def _arrays_of(path: str) -> str:
    return f"model.{path.replace('/', '.')}.arrays."


def _shown(names: list[str]) -> str:
    """As their owner knows them: a table once, and the optimizer's state as one."""
    short = (
        "the optimizer" if n.startswith("optimizer") else n.removeprefix("model.") for n in names
    )
    return ", ".join(
        dict.fromkeys(re.sub(r"\.(arrays\..*|last_commit\.value|value)$", "", n) for n in short)
    )


def _is_key(array: jax.Array) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
