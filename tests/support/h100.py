"""Compiles JAX functions for H100s on a machine that has no GPU.

JAX_PLATFORMS must be set, or JAX does not offer the compile-only CUDA back end.
`JMEMLAYER_COMPILE_FOR=a100`, `l4` or `b200` gives them that card's architecture instead. Mosaic
GPU compiles for only one in each process.
"""

import dataclasses
import functools
import importlib.metadata
import os
import re
import secrets
import shutil
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
import pytest
from jax.experimental import topologies
from jaxlib.mlir import ir

# A `stream_executor.GpuTargetConfigProto` for the H100 SXM 80 GB.
_H100 = """
gpu_device_info {
  cuda_compute_capability { CAPABILITY }
  core_count: 132
  fpus_per_core: 128
  clock_rate_ghz: 1.98
  threads_per_warp: 32
  threads_per_block_limit: 1024
  threads_per_core_limit: 2048
  registers_per_block_limit: 65536
  registers_per_core_limit: 65536
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  l2_cache_size: 52428800
  device_memory_size: 84942979072
  memory_bandwidth: 3352320000000
}
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
"""
CARDS = {"a100": (8, 0), "l4": (8, 9), "h100": (9, 0), "b200": (10, 0)}
CAPABILITY = CARDS[os.environ.get("JMEMLAYER_COMPILE_FOR", "h100")]
TARGET = "sm_{}{}".format(*CAPABILITY) + "a" * (CAPABILITY >= (9, 0))
_CALL_TARGET = "mosaic_gpu_v2"


@dataclasses.dataclass(frozen=True)
class Kernel:
    """One compiled Mosaic GPU kernel."""

    name: str
    ptx: str = dataclasses.field(repr=False)
    sass: str | None = dataclasses.field(repr=False)  # None without nvdisasm.
    registers: int
    spill_bytes: int  # Spill stores plus spill loads.
    grid: tuple[int, ...]
    block: tuple[int, ...]
    params: tuple[int, ...]  # Each PTX parameter's place in (*operands, *results).


@dataclasses.dataclass(frozen=True)
class Report:
    """A compiled function. Only `kernels` makes dumps; the rest comes from XLA at no cost."""

    memory: Any  # `Compiled.memory_analysis()`, for each device.
    hlo: str = dataclasses.field(repr=False)

    @property
    def launches(self) -> int:
        """How many places in the program call a Mosaic GPU kernel."""
        return len(self._configs())

    @property
    def operations(self) -> list[str]:
        """The instructions that the GPU runs in turn. Each is one launch, but a sort or a loop."""
        lines = self.hlo[self.hlo.index("ENTRY") :].splitlines()
        runs = r" (fusion|custom-call|copy|sort|while|conditional|call|[\w-]+-start)\("
        empty = r"= \w+\[(\d+,)*0[],]"
        return [line for line in lines if re.search(runs, line) and not re.search(empty, line)]

    @property
    def round_trips(self) -> list[str]:
        """What makes the host wait for the GPU: a loop's or a branch's condition, or a callback."""
        return re.findall(r' (?:while|conditional)\(|custom_call_target="\w*callback', self.hlo)

    @property
    def kernels(self) -> list[Kernel]:
        """The distinct Mosaic GPU kernels, in the order of the HLO."""
        return [_dump_kernel(config) for config in dict.fromkeys(self._configs())]

    def _configs(self) -> list[str]:
        return re.findall(rf'custom_call_target="{_CALL_TARGET}".*?backend_config=(.*)', self.hlo)


def require_compiler():
    """Skips the test if nothing here can compile for a GPU, or fails it where CI insists."""
    if not _installed("jax-cuda13-plugin"):
        reason = f"needs `pip install jax-cuda13-plugin=={jax.__version__}`"
    elif not (_installed("nvidia-cuda-nvcc") or shutil.which("ptxas")):
        reason = "needs ptxas: `pip install nvidia-cuda-nvcc`"
    else:
        return
    if os.environ.get("CI") and os.environ.get("JMEMLAYER_REQUIRE_H100_COMPILE") == "1":
        pytest.fail(reason)
    pytest.skip(reason)


@functools.cache
def h100_mesh(count=1, capability=CAPABILITY):
    """A mesh of `count` compile-only H100s along the axis "gpu", or of other GPUs as large."""
    require_compiler()
    extension = " feature_extension: ACCELERATED_FEATURES" * (capability >= (9, 0))
    config = _H100.replace("CAPABILITY", "major: {} minor: {}".format(*capability) + extension)
    topology = topologies.get_topology_desc(
        platform="cuda", target_config=config, topology=f"1x1x{count}"
    )
    return jax.sharding.Mesh(topology.devices, ("gpu",))


def compile_for_h100(jitted, *args):
    """Compiles the result of `jax.jit` for `args`, and returns a `Report`.

    Arguments are pytrees of arrays or `ShapeDtypeStruct`s. One whose sharding is over an
    `h100_mesh` keeps it; the rest are replicated over that mesh, or go on a single H100.
    """
    meshes = [x.sharding.mesh for x in jax.tree.leaves(args) if _is_placed(x)]
    replicated = jax.NamedSharding(meshes[0] if meshes else h100_mesh(), jax.P())

    def place(x):
        return x if _is_placed(x) else jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=replicated)

    # With no GPU to ask, Mosaic would assume an H100.
    with mock.patch("jax.experimental.mosaic.gpu.utils._infer_arch", lambda: CAPABILITY):
        compiled = jitted.lower(*jax.tree.map(place, args)).compile()
    return Report(compiled.memory_analysis(), compiled.as_text())


def _installed(distribution):
    return any(importlib.metadata.distributions(name=distribution))


def _is_placed(x):
    return (
        isinstance(x, jax.ShapeDtypeStruct)
        and isinstance(x.sharding, jax.NamedSharding)
        and isinstance(x.sharding.mesh, jax.sharding.Mesh)
    )


@functools.cache
def _dump_kernel(config):
    """Compiles one kernel again, alone and under a new hash, so that no cache can answer."""
    with ir.Context():
        attributes = {
            entry.name: entry.attr.value_bytes
            if isinstance(entry.attr, ir.StringAttr)
            else entry.attr.value
            for entry in ir.DictAttr(ir.Attribute.parse(config))
        }
    attributes["kernel_hash"] = secrets.token_bytes(len(attributes["kernel_hash"]))
    buffer = jax.ShapeDtypeStruct((1,), np.uint8)  # The kernel is never launched.
    call = jax.jit(lambda x: jax.ffi.ffi_call(_CALL_TARGET, buffer)(x, **attributes))
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_TO=folder),
    ):
        compile_for_h100(call, buffer)
        (ptx,) = Path(folder).glob("*.ptx")
        return _read_kernel(ptx)


def _read_kernel(ptx):
    info = ptx.with_suffix(".ptxas").read_text()
    sass = ptx.with_suffix(".sass_ctrl")
    # PTX parameters are in order of first use. The host code that launches the kernel loads
    # each one from an array of buffers, which gives the order away.
    log = ptx.with_suffix(".mlir-passes.log").read_text()
    launch = _find(
        r"gpu\.launch_func .* blocks in \((.*?)\) threads in \((.*?)\).* args\((.*?)\)", log
    )
    host = log[log.rindex("func.func @", 0, launch.start()) : launch.start()]
    constants = dict(re.findall(r"(%\w+) = arith\.constant (\d+) : index", host))
    entries = dict(re.findall(r"(%\w+) = llvm\.getelementptr %\w+\[(\d+)\]", host))
    buffers = {
        value: int(entries.get(entry, 0))
        for value, entry in re.findall(r"(%\w+) = llvm\.load (%\w+)", host)
    }
    grid, block, params = (re.findall(r"%\w+", group) for group in launch.groups())
    spills = _find(r"(\d+) bytes spill stores, (\d+) bytes spill loads", info)
    return Kernel(
        name=_find(r"entry function '(\w+?)(_mosaic_gpu_kernel)?'", info)[1],
        ptx=ptx.read_text(),
        sass=sass.read_text() if sass.exists() else None,
        registers=int(_find(r"Used (\d+) registers", info)[1]),
        spill_bytes=int(spills[1]) + int(spills[2]),
        grid=tuple(int(constants[value]) for value in grid),
        block=tuple(int(constants[value]) for value in block),
        params=tuple(buffers[value] for value in params),
    )


def _find(pattern, text):
    if match := re.search(pattern, text):
        return match
    raise RuntimeError(f"unexpected dump format: nothing matches {pattern!r}")
