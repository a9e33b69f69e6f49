"""Runs a model's forward pass, then commits the writes that its layers recorded."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jmemlayer.jax_internals import ordering
from jmemlayer.layers.table_layer import (
    Scope,
    TableLayer,
    TableMetrics,
    TableState,
    recording,
    table_layers,
)
from jmemlayer.table import batches
from jmemlayer.table.batches import Batch
from jmemlayer.table.geometry import check_count
from jmemlayer.table.results import Metrics

Records = Sequence[Sequence[Batch]]  # For each layer.


class _Pass(NamedTuple):
    loss: Array
    aux: Any
    grads: Any
    records: Records  # Those of a `HashEmbedding` hold gradients in place of rows.


def value_and_grad(
    loss_fn: Callable[..., Any],
    *,
    has_aux: bool = False,
    wrt: nnx.filterlib.Filter = nnx.Param,
    loss_scale: Any = None,
    microbatches: int = 1,
    skip_if: Callable[[Array, Any], Array] | None = None,
    now: Any = None,
) -> Callable[..., Any]:
    """Differentiates a loss as `nnx.value_and_grad` does, and then updates the model's tables.

    The model is the first argument. Its `MemoryLayer`s store the rows that they were given, and its
    `HashEmbedding`s take an optimizer step on the rows that have a gradient. The gradients that
    come back are those of the other parameters, for your own optimizer.

    Args:
        loss_fn: The loss, which is called as `loss_fn(model, *args, **kwargs)`.
        has_aux: Whether `loss_fn` returns `(loss, aux)`.
        wrt: The variables to differentiate. A `HashEmbedding` is trained if this would select an
            `nnx.Param` inside it, and is otherwise frozen.
        loss_scale: Multiplies the loss during differentiation. All that comes back is unscaled.
        microbatches: Splits the leading axis of each array in `args`, averages the losses and
            gradients of the parts, stacks their `aux`, and commits once.
        skip_if: Given the loss and gradients, whether your optimizer skips this step; if so,
            `HashEmbedding`s skip it too. They always do when a gradient is not finite.
        now: The tables' clock: a step, or the event time in seconds. By default it advances by 1.

    Returns:
        A function with the arguments of `loss_fn`, which returns `loss, grads`.

    Example:
        >>> import jmemlayer as jml
        >>> users = jml.HashEmbedding(capacity=100, dim=2)
        >>> step = nnx.jit(jml.value_and_grad(lambda users, ids: users(ids).sum()))
        >>> loss, grads = step(users, jml.int64([7, 2**40]))
        >>> int(users.table.size)
        2
    """
    check_count("microbatches", microbatches, 2**31)
    dense = nnx.All(wrt, nnx.Not((TableState, TableMetrics)))

    def differentiate(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Pass:
        frozen = _left_out(model, wrt)

        def forward(model: Any, zeros: Any, args: Any, kwargs: Any) -> tuple[Array, Any]:
            with recording(model, Scope("gradient"), zeros, frozen) as records:
                result = loss_fn(model, *args, **kwargs)
            loss, aux = result if has_aux else (result, None)
            return loss if loss_scale is None else loss * loss_scale, (loss, aux, records)

        layers = enumerate(table_layers(model).values())
        trainable = [layer.rule.takes_gradients and index not in frozen for index, layer in layers]
        zeros: list[Any] = [None] * len(trainable)
        if any(trainable):
            # To get the gradient of each looked-up row, zeros are added to it and differentiated.
            # They must be inputs, so a first trace of the loss finds their shapes.
            def dry_run() -> Records:
                return forward(*nnx.clone((model, None, args, kwargs)))[1][2]

            zeros = [
                tuple(jnp.zeros_like(r.values["rows"], jnp.float32) for r in made)
                if trains
                else None
                for trains, made in zip(trainable, jax.eval_shape(dry_run), strict=True)
            ]
        both = nnx.value_and_grad(forward, argnums=(nnx.DiffState(0, dense), 1), has_aux=True)
        (_, (loss, aux, records)), (grads, row_grads) = both(model, zeros, args, kwargs)
        grads, row_grads = _divide((grads, row_grads), loss_scale)
        row_grads = _divide(row_grads, microbatches if microbatches > 1 else None)
        for index, each in enumerate(row_grads):
            if each is not None:
                pairs = zip(records[index], each, strict=True)
                records[index] = [record._replace(values={"rows": g}) for record, g in pairs]
        return _Pass(loss, aux, grads, records)

    @functools.wraps(loss_fn)
    def step(model: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        if microbatches == 1:
            done = differentiate(model, args, kwargs)
        else:
            done = _accumulate(lambda m, a: differentiate(m, a, kwargs), model, args, microbatches)
        finite = jnp.array([True, *(jnp.isfinite(g).all() for g in jax.tree.leaves(done.grads))])
        skip = None if skip_if is None else skip_if(done.loss, done.grads)
        result = (done.loss, done.aux) if has_aux else done.loss, done.grads
        _commit(model, done.records, result, now, finite.all(), skip)
        return result

    return step


def committing(function: Callable[..., Any], *, now: Any = None) -> Callable[..., Any]:
    """Wraps `function` so that its writes to `MemoryLayer`s are stored. Nothing is trained.

    Args:
        function: `function(model, *args, **kwargs)`, such as a step that only caches pool items.
        now: The tables' clock: a step, or the event time in seconds. By default it advances by 1.

    Example:
        >>> import jmemlayer as jml
        >>> cache = jml.MemoryLayer(capacity=100, dim=2)
        >>> store = jml.committing(lambda cache, ids, rows: cache.write(ids, rows))
        >>> store(cache, jml.int64([7]), jnp.ones((1, 2)))
        >>> cache.read(jml.int64([7, 8])).found.tolist()
        [True, False]
    """

    @functools.wraps(function)
    def run(model: Any, *args: Any, **kwargs: Any) -> Any:
        with recording(model, Scope("write")) as records:
            result = function(model, *args, **kwargs)
        _commit(model, records, result, now)
        return result

    return run


def metrics(model: Any) -> dict[str, Metrics]:
    """Returns what the last step did to each table of a model, by the path of its layer.

    Args:
        model: An NNX module, or a Linen module's variables. A layer that the step left alone
            reports zeros, and its occupancy.

    Example:
        >>> import jmemlayer as jml
        >>> cache = jml.MemoryLayer(capacity=100, dim=2)
        >>> store = jml.committing(lambda cache, ids, rows: cache.write(ids, rows))
        >>> store(cache, jml.int64([7]), jnp.ones((1, 2)))
        >>> int(jml.metrics({"items": cache})["items"].inserts)
        1
    """
    return {path: layer.metrics for path, layer in table_layers(model).items()}


def _commit(
    model: Any, records: Records, result: Any, now: Any, finite: Any = None, skip: Any = None
) -> None:
    # A table is written in place only once it has been read, and all that was read from it went
    # into the result or into a record.
    reads = ordering.summary((result, records))
    for layer, made in zip(table_layers(model).values(), records, strict=True):
        if not made:
            layer.clear_metrics()
            continue
        batch = batches.concatenate(made)
        if layer.rule.takes_gradients:
            batch = batch._replace(spoiled=jnp.broadcast_to(~finite, len(batch.keys)))
            if skip is not None:  # A step that is not finite is counted, even if it is skipped.
                mask = batch.spoiled | ~skip
                batch = batch._replace(mask=mask if batch.mask is None else mask & batch.mask)
        layer.commit(batch, now=now, after=reads)


def _left_out(model: Any, wrt: nnx.filterlib.Filter) -> set[int]:
    """The positions in `table_layers` of the embeddings that `wrt` does not select."""
    selects, left_out = nnx.filterlib.to_predicate(wrt), set()
    layers = [(path, node) for path, node in nnx.iter_graph(model) if isinstance(node, TableLayer)]
    for index, (path, layer) in enumerate(layers):
        rows = layer.arrays["rows"]
        either = rows, nnx.Param(rows.get_raw_value())
        selected = any(selects((*path, "arrays", "rows"), variable) for variable in either)
        if layer.rule.takes_gradients and not selected:
            left_out.add(index)
    return left_out


def _accumulate(
    differentiate: Callable[[Any, Any], _Pass], model: Any, args: tuple[Any, ...], count: int
) -> _Pass:
    def split(array: Any) -> Array:
        if not jnp.ndim(array) or len(array) % count:
            raise ValueError(
                f"{count} microbatches do not divide an argument of shape {jnp.shape(array)}. Pass"
                " what all of them share by keyword."
            )
        return array.reshape(count, len(array) // count, *array.shape[1:])

    pieces: Any = nnx.split(model, TableState, ...)
    graph, tables, others = pieces

    def run(others: Any, part: Any) -> tuple[Any, _Pass]:
        copy = nnx.merge(graph, tables, others, copy=True)
        done = differentiate(copy, part)
        return nnx.state(copy, nnx.Not(TableState)), done

    def add(carry: tuple[Any, Any], part: Any) -> tuple[Any, _Pass]:
        others, done = run(carry[0], part)
        return (others, jax.tree.map(jnp.add, carry[1], done.grads)), done._replace(grads=None)

    parts = jax.tree.map(split, args)
    shapes = jax.eval_shape(run, others, jax.tree.map(lambda part: part[0], parts))[1].grads
    (others, total), done = lax.scan(add, (others, jax.tree.map(jnp.zeros_like, shapes)), parts)
    nnx.update(model, others)
    return done._replace(loss=done.loss.mean(), grads=_divide(total, count))


def _divide(tree: Any, divisor: Any) -> Any:
    return tree if divisor is None else jax.tree.map(lambda x: (x / divisor).astype(x.dtype), tree)
