"""Keeps an approximate Faiss index as fresh as a model's cache. It needs `faiss-cpu`."""

import tempfile

import faiss
import numpy as np
from flax import nnx

import jmemlayer as jml
from jmemlayer import serving

DIM = 16


def follower_for(index, run):
    """This is all that it takes. Faiss may not be searched while it is changed, so `poll` it."""

    def upsert(ids, rows):
        index.remove_ids(ids)
        index.add_with_ids(rows, ids)

    return serving.Follower(run, serving.RowFeed(upsert, delete=index.remove_ids))


def score(memory, inputs):
    return (memory.read(inputs["item"]).rows * inputs["query"]).sum(axis=1)


@nnx.jit(donate_argnums=0)
def write(memory, ids, rows):
    """Stands for a training step."""
    jml.committing(lambda memory: memory.write(ids, rows))(memory)


def main():
    """Returns the item that is nearest to one query, at each stage of that item's life."""
    rows = np.random.default_rng(0).normal(size=(2001, DIM)).astype(np.float32)
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    catalogue, query, new_item = rows[1:], rows[:1], jml.int64([2**40])
    index = faiss.index_factory(DIM, "IVF16,Flat", faiss.METRIC_INNER_PRODUCT)
    index.train(catalogue)
    index.nprobe, nearest = 4, {}

    memory = jml.MemoryLayer(capacity=8192, dim=DIM)
    write(memory, jml.int64(np.arange(len(catalogue))), catalogue)
    with (
        tempfile.TemporaryDirectory() as run,
        serving.Streamer(run, memory, score, {"item": new_item, "query": query}) as streamer,
        follower_for(index, run) as follower,
    ):

        def search(stage):
            streamer.flush(memory)
            while follower.poll():
                pass
            nearest[stage] = index.search(query, 1)[1].item()
            print(f"{stage}: {index.ntotal} items, and the nearest is {nearest[stage]}")

        search("at the start")
        write(memory, new_item, query)
        search("a new item")
        serving.rollback(run, to=0)
        search("rolled back")
        serving.release(run)
        search("released")
        memory.delete(new_item, donate=True)
        search("deleted")
    return nearest


if __name__ == "__main__":
    main()
