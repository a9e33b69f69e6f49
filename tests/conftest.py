"""Tests run on eight virtual CPU devices, except under `pytest -m gpu`."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
GPU_FOLDERS = ("core", "pallas_kernels")  # They need neither DuckDB nor grain.


def _on_gpu(config):
    return config.getoption("markexpr") == "gpu"


def pytest_configure(config):
    if not _on_gpu(config):
        os.environ.setdefault("JAX_PLATFORMS", "cpu")
    import jax

    jax.config.update("jax_num_cpu_devices", 8)
    import jmemlayer

    # The subpackages lie beside the package, which matters when it is run from a bare checkout.
    if Path(jmemlayer.__file__).parent.parent == ROOT:
        jmemlayer.__path__.append(str(ROOT))


@pytest.fixture(scope="session", autouse=True)
def _cached_programs():
    """Workers, the commands that they start and later runs all share the user's cache."""
    from jmemlayer.jax_internals import program_cache

    with program_cache.enabled():
        yield


def pytest_ignore_collect(collection_path, config):
    folder = collection_path.parent == ROOT / "tests"
    return (folder and _on_gpu(config) and collection_path.name not in GPU_FOLDERS) or None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Long runs, compiling for a GPU and interpreting its kernels are always slow."""
    for item in items:
        marked = any(map(item.get_closest_marker, ("optimized", "h100_compile")))
        if marked or "pallas_interpret" in item.name:
            item.add_marker(pytest.mark.slow)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    import jax

    # Most tests spend their time in LLVM's optimiser, on programs that run once. XLA's own passes,
    # which decide what is copied, run either way.
    quick = not any(map(item.get_closest_marker, ("optimized", "gpu", "h100_compile")))
    jax.config.update("jax_disable_most_optimizations", quick)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(int(quick))
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")
