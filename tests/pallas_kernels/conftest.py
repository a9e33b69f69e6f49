from functools import partial

import jax
import numpy as np
import pytest

from jmemlayer import pallas_kernels
from support import h100, ptx_emulator


def _run_on(device, interpret, function, *args, **options):
    with jax.default_device(device):
        result = function(*args, **options, interpret=interpret)
    return jax.tree.map(np.asarray, result)


def _emulate(function, *args, **options):
    jitted = jax.jit(partial(function, **options))
    (kernel,) = h100.compile_for_h100(jitted, *args).kernels
    assert ".target sm_90a" in kernel.ptx
    assert kernel.spill_bytes == 0
    operands = [np.array(x) for x in args]
    for operand in operands:
        operand.flags.writeable = False
    if function is pallas_kernels.scatter:
        result = operands.pop(0).copy()
        operands.append(result)
    else:
        # A byte that the kernel fails to write shows as 0xA5.
        result = jax.tree.map(
            lambda x: np.full((*x.shape, x.dtype.itemsize), 0xA5, np.uint8).view(x.dtype)[..., 0],
            jax.eval_shape(jitted, *args),
        )
    ptx_emulator.run(kernel, [*operands, *jax.tree.leaves(result)])
    return result


@pytest.fixture(
    params=[
        "interpreted",
        pytest.param("emulated", marks=pytest.mark.h100_compile),
        pytest.param("hardware", marks=pytest.mark.gpu),
    ]
)
def run(request):
    """`run(kernel, *args, **options)` gives NumPy results, in each way that a kernel can run."""
    if request.param == "emulated":
        h100.require_compiler()
        call = _emulate
    elif request.param == "hardware":
        call = partial(_run_on, request.getfixturevalue("gpu"), False)
    else:
        call = partial(_run_on, jax.devices()[0], True)
    with jax.numpy_dtype_promotion("strict"):
        yield call


@pytest.fixture
def gpu():
    if jax.default_backend() != "gpu":
        pytest.skip("needs a GPU, and JAX_PLATFORMS=cuda,cpu")
    return jax.local_devices()[0]
