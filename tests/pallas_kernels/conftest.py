from functools import partial

import jax
import numpy as np
import pytest

from support import emulated, h100


def _run_on(device, interpret, function, *args, **options):
    with jax.default_device(device):
        result = function(*args, **options, interpret=interpret)
    return jax.tree.map(np.asarray, result)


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
        call = emulated.run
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
