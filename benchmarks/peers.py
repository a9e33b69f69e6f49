"""FBGEMM's and TorchRec's side of each operation, in the fastest form that gives right answers."""

import functools

import torch
import workloads
from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode
from fbgemm_gpu.split_table_batched_embeddings_ops_inference import (
    IntNBitTableBatchedEmbeddingBagsCodegen,
)
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    EmbeddingLocation,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from torchrec import JaggedTensor
from torchrec.modules.mc_modules import LRU_EvictionPolicy, MCHManagedCollisionModule

_CHUNK = 2**16


def probe(ids, identities, fallback=False):
    return torch.ops.fbgemm.zero_collision_hash(
        ids,
        identities,
        workloads.MAX_PROBE,
        circular_probe=True,
        readonly=True,
        disable_fallback=not fallback,
    )[0]


@functools.lru_cache(1)
def filled(capacity, load):
    return placed(workloads.candidates(capacity, load), capacity)


def placed(ids, capacity):
    """The operator cannot insert on a CPU, but it gives an empty table's home slots."""
    identities = torch.full((capacity, 1), -1)
    homes, stored = probe(torch.from_numpy(ids), identities, True).numpy(), identities.numpy()[:, 0]
    for start in range(0, len(ids), _CHUNK):
        waiting, slots = ids[start : start + _CHUNK], homes[start : start + _CHUNK]
        for _ in range(workloads.MAX_PROBE):
            free = stored[slots] == -1
            stored[slots[free]] = waiting[free]
            lost = stored[slots] != waiting
            waiting, slots = waiting[lost], (slots[lost] + 1) % capacity
    return identities


def embedding_table(capacity, dim, optimizer, learning_rate):
    return SplitTableBatchedEmbeddingBagsCodegen(
        [(capacity, dim, EmbeddingLocation.HOST, ComputeDevice.CPU)],
        optimizer=optimizer,
        learning_rate=learning_rate,
        eps=1e-10,
    )


def managed_collisions(capacity):
    """TorchRec's only module that inserts on a CPU. It evicts at every step, as ours does."""
    return MCHManagedCollisionModule(capacity, torch.device("cpu"), LRU_EvictionPolicy(), 1)


def remap(module, ids):
    lengths = torch.ones(len(ids), dtype=torch.int32)
    return module({"f": JaggedTensor(ids, lengths=lengths)})["f"].values()


class Side:
    def __init__(self, case):
        self.case, self.identities = case, filled(case.capacity, case.load)
        self.offsets = torch.arange(case.batch + 1)

    def ids(self, ids):
        return torch.from_numpy(ids)

    rows = ids

    def locate(self, ids):
        return probe(ids, self.identities)

    def holds(self, ids):
        return probe(torch.from_numpy(ids), self.identities).numpy() >= 0

    def row_chunks(self):
        for start in range(0, self.case.capacity, _CHUNK):
            ids = self.identities.numpy()[start : start + _CHUNK, 0]
            yield (
                slice(start, start + _CHUNK),
                torch.from_numpy(workloads.rows_for(ids, self.case.dim)),
            )


class Locate(Side):
    def __call__(self, ids):
        return self.locate(ids)

    def ids_at(self, slots):
        return self.identities[slots, 0].numpy()


class Read(Side):
    def __init__(self, case):
        super().__init__(case)
        pack = torch.ops.quantized.embedding_bag_byte_prepack
        self.packed = torch.cat([pack(rows) for _, rows in self.row_chunks()])

    def __call__(self, ids):
        return torch.ops.quantized.embedding_bag_byte_rowwise_offsets(
            self.packed, self.locate(ids), self.offsets, include_last_offset=True
        )


class InferenceRead(Side):
    """FBGEMM's own table for serving, whose scales and offsets are float16."""

    def __init__(self, case):
        super().__init__(case)
        self.table = IntNBitTableBatchedEmbeddingBagsCodegen(
            [("rows", case.capacity, case.dim, SparseType.INT8, EmbeddingLocation.HOST)],
            device="cpu",
            output_dtype=SparseType.FP32,
            bounds_check_mode=BoundsCheckMode.NONE,
        )
        self.table.initialize_weights()
        codes, scales = self.table.split_embedding_weights()[0]
        for part, rows in self.row_chunks():
            packed = torch.ops.fbgemm.FloatToFused8BitRowwiseQuantized(rows)
            codes[part] = packed[:, : case.dim]
            scales[part] = (
                packed[:, case.dim :].clone().view(torch.float32).half().view(torch.uint8)
            )

    def __call__(self, ids):
        return self.table(self.locate(ids), self.offsets)


class Trained(Side):
    def __init__(self, case, optimizer, learning_rate, managed):
        super().__init__(case)
        self.table = embedding_table(case.capacity, case.dim, optimizer, learning_rate)
        self.weights = self.table.split_embedding_weights()[0]
        self.module = managed_collisions(case.capacity) if managed else None
        if managed:
            resident = self.identities[self.identities >= 0]
            remap(self.module, resident)
            self.identities = self.module._mch_sorted_raw_ids.new_zeros(case.capacity, 1)
            self.identities[self.module._mch_remapped_ids_mapping, 0] = (
                self.module._mch_sorted_raw_ids
            )
        for part, rows in self.row_chunks():
            self.weights[part] = rows

    def locate(self, ids):
        return remap(self.module, ids) if self.module else super().locate(ids)

    def stored(self, ids):
        if self.module:
            self.module.eval()
        rows = self.weights[self.locate(torch.from_numpy(ids))].numpy()
        if self.module:
            self.module.train()
        return rows


class Write(Trained):
    """Writeback through the TBE. Only one occurrence of an ID may carry a gradient."""

    def __init__(self, case, managed=False):
        super().__init__(case, EmbOptimType.EXACT_SGD, 1.0, managed)
        self.owners = torch.zeros(case.capacity, dtype=torch.int64)

    def __call__(self, batch):
        ids, rows = batch
        slots, positions = self.locate(ids), self.offsets[:-1]
        self.owners[slots] = positions
        cached = self.table(slots, self.offsets)
        cached.backward((cached.detach() - rows).mul_((self.owners[slots] == positions)[:, None]))


class Adagrad(Trained):
    def __init__(self, case, managed=False):
        super().__init__(case, EmbOptimType.EXACT_ADAGRAD, 0.1, managed)

    def __call__(self, batch):
        ids, gradients = batch
        self.table(self.locate(ids), self.offsets).backward(gradients)
