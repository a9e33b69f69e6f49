"""Runs a function of `pallas_kernels` with each of its launches compiled, and its PTX emulated."""

import dataclasses
import itertools
import re
from unittest import mock

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jmemlayer.pallas_kernels import compiled
from support import h100, ptx_emulator

_launch = compiled.run


def run(function, *args, edit=str, **options):
    """The results as NumPy arrays. Those of racing kernels must be equal in every order of warps.

    `edit` changes each kernel's PTX.
    """
    launches, results = {}, []
    for order in ptx_emulator.ORDERS:
        numbers = itertools.count()

        def emulate(*launch, order=order, numbers=numbers):
            if (number := next(numbers)) not in launches:
                launches[number] = _compile(*launch, edit)
            return _emulate(*launches[number], *launch[-2:], order)

        with mock.patch.object(compiled, "run", emulate), jax.disable_jit():
            result = function(*jax.tree.map(jnp.asarray, args), **options)
        results.append(jax.tree.map(np.asarray, result))
        if not any("atom." in kernel.ptx for kernel, _ in launches.values()):
            return results[0]
    chex.assert_trees_all_equal(*results)
    return results[0]


def _compile(body, blocks, block_size, inputs, outputs, edit):
    """The kernel, and the place of each of its operands among the inputs and the outputs."""

    def launch(*arrays):
        given = [x if isinstance(x, jax.Array) else y for x, y in zip(arrays, every, strict=True)]
        return _launch(body, blocks, block_size, given[: len(inputs)], given[len(inputs) :])

    every = [*inputs, *outputs]
    arrays = [x if isinstance(x, jax.Array) else None for x in every]
    with jax.disable_jit(False):
        jitted = jax.jit(launch, donate_argnums=range(len(inputs), len(every)), keep_unused=True)
        report = h100.compile_for_h100(jitted, *arrays)
        (kernel,) = report.kernels
    assert f".target {h100.TARGET}\n" in kernel.ptx
    assert kernel.spill_bytes == 0
    (call,) = report.operations
    given = [place for place, array in enumerate(arrays) if array is not None]
    numbers = dict(re.findall(r"(%\S+) = \S+ parameter\((\d+)\)", report.hlo))
    operands = re.findall(r"%[^\s,]+", re.search(r"custom-call\((.*?)\)", call)[1])
    places = [given[int(numbers[name])] for name in operands]
    return dataclasses.replace(kernel, ptx=edit(kernel.ptx)), places


def _emulate(kernel, places, inputs, outputs, order):
    buffers = [np.array(x) if isinstance(x, jax.Array) else _unwritten(x) for x in inputs + outputs]
    for buffer in buffers[: len(inputs)]:
        buffer.flags.writeable = False
    fresh = [i for i, x in enumerate(outputs, len(inputs)) if not isinstance(x, jax.Array)]
    ptx_emulator.run(kernel, [buffers[place] for place in places + fresh], order=order)
    return [jnp.asarray(buffer) for buffer in buffers[len(inputs) :]]


def _unwritten(kind):
    """A byte that the kernel fails to write shows as 0xA5."""
    raw = np.full((*kind.shape, kind.dtype.itemsize), 0xA5, np.uint8)
    return np.ascontiguousarray(raw.view(kind.dtype)[..., 0])
