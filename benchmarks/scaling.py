"""A device's memory and traffic for 500M items at dim 512, from steps compiled for H100s.

Nothing runs, and no GPU is needed:  JAX_PLATFORMS=cpu PYTHONPATH=tests python benchmarks/scaling.py
"""

import dataclasses
import math
import re

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

import jmemlayer as jml
from jmemlayer.table.spec import Placement
from support import h100

ITEMS, DIM, BATCH = 500_000_000, 512, 16_384  # The batch is a device's.
LOAD = 0.75


def compile_step(gpus, dtype):
    """A read and a write, as `MemoryLayer(read="before")` makes in each step."""
    mesh = h100.h100_mesh(gpus)
    layer = nnx.eval_shape(
        lambda: jml.MemoryLayer(int(ITEMS / LOAD), DIM, dtype=dtype, read="before")
    )
    spec = dataclasses.replace(
        layer.spec, implementation="pallas", placement=Placement.over(mesh, None)
    )
    layer.load(jml.Table(spec.abstract_arrays(), spec))
    graph, state = nnx.split(layer)

    def step(state, ids, rows):
        layer = nnx.merge(graph, state)
        return jml.committing(lambda layer: layer(ids, rows))(layer), nnx.state(layer)

    def batch(width, dtype):
        sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        return jax.ShapeDtypeStruct((gpus * BATCH, width), dtype, sharding=sharding)

    arguments = (
        state,
        jml.Int64(batch(2, jnp.uint32)),
        batch(DIM, jnp.bfloat16 if spec.is_int8 else dtype),
    )
    return spec, h100.compile_for_h100(jax.jit(step, donate_argnums=0), *arguments)


def exchanged_bytes(hlo, gpus):
    """A device's all-to-all buffers: for spread IDs, and those that only a skewed batch uses."""
    usual = skewed = 0
    for bits, dims in re.findall(r"= [a-z]+(\d*)\[([\d,]+)\]\S* all-to-all(?:-done)?\(", hlo):
        shape = [int(size) for size in dims.split(",")]
        size = int(bits or 8) // 8 * math.prod(shape)
        if gpus * BATCH in shape:
            skewed += size
        else:
            usual += size
    assert usual and skewed, "the compiled program has another form"
    return usual, skewed


def main():
    print(
        "GPUs  rows      table GiB  temporaries MiB  all-to-all MiB  more if skewed MiB  served GiB"
    )
    for gpus, dtype in (
        (8, "int8"),
        (8, "bfloat16"),
        (64, "int8"),
        (64, "bfloat16"),
        (64, "float32"),
    ):
        spec, report = compile_step(gpus, dtype)
        assert report.memory.alias_size_in_bytes >= spec.shard_bytes
        usual, skewed = exchanged_bytes(report.hlo, gpus)
        print(
            f"{gpus:4}  {dtype:8} {spec.shard_bytes / 2**30:10.1f}"
            f" {report.memory.temp_size_in_bytes / 2**20:16.0f} {usual / 2**20:15.1f}"
            f" {skewed / 2**20:19.1f} {spec.quantized().shard_bytes / 2**30:11.1f}"
        )


if __name__ == "__main__":
    main()
