"""The reference ranker's training step in PyTorch, from the weights of a trained one."""

import functools

import numpy as np
import peers
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from flax import nnx
from torch.nn import functional

from jmemlayer.serving.id_rules import hash_text


class Embedding:
    """A TBE behind TorchRec's managed collisions, or behind FBGEMM's read-only probe."""

    def __init__(self, layer, optimizer, rate, managed):
        items, capacity = layer.table.items(), layer.table.capacity
        self.dim = layer.table.dim  # The TBE needs a multiple of 4.
        self.table = peers.embedding_table(capacity, -(-self.dim // 4) * 4, optimizer, rate)
        self.module = peers.managed_collisions(capacity) if managed else None
        self.identities = peers.placed(items.ids, capacity)
        slots = self.locate(torch.from_numpy(items.ids))
        self.table.split_embedding_weights()[0][slots, : self.dim] = torch.from_numpy(items.rows)
        self.owners = torch.zeros(capacity, dtype=torch.int64)

    def locate(self, ids):
        if self.module:
            return peers.remap(self.module, ids)
        # A token that only the pool has met was never stored, and the probe cannot add it.
        return peers.probe(ids, self.identities).clamp(min=0)

    def pooled(self, ids, offsets, weights):
        return self.table(self.locate(ids), offsets, weights)[:, : self.dim]

    def writeback_loss(self, ids, rows):
        slots, offsets = self.locate(ids), torch.arange(len(ids) + 1)
        self.owners[slots] = offsets[:-1]
        cached, last = self.table(slots, offsets), self.owners[slots] == offsets[:-1]
        return (cached * ((cached.detach() - rows.detach()) * last[:, None])).sum()


def bags(columns):
    """Padded `(ids, weights)` columns as the jagged input of one TBE call, column by column."""
    ids, weights = (np.concatenate([c[part][c[1] > 0] for c in columns]) for part in (0, 1))
    lengths = np.concatenate([(column[1] > 0).sum(axis=1) for column in columns])
    return tuple(map(torch.from_numpy, (ids, np.append(0, lengths.cumsum()), weights)))


def prepare(encoding, batch):
    """What a data loader would do, and so is not timed."""

    def column(tokens):
        return np.asarray(tokens["ids"]), tokens["weights"]

    columns = []
    for role, name, features in (
        ("user", encoding.user, encoding.context),
        ("item", encoding.item, encoding.always_on),
    ):
        ids = np.asarray(batch.inputs[name])[:, None] ^ hash_text(f"id:{role}")
        columns += [(ids, np.ones(ids.shape, np.float32))]
        columns += [column(batch.inputs[feature.name]) for feature in features]
    live = batch.items.mask
    tower = tuple(part[live] for part in column(batch.items.tokens))
    return {
        "columns": bags(columns),
        "known": torch.from_numpy(np.stack([c[1].sum(axis=1) > 0 for c in columns], axis=1)),
        "tower": bags([tower]),
        "tower_columns": torch.from_numpy(tower[1].sum(axis=1, keepdims=True).clip(1)),
        "items": torch.from_numpy(np.asarray(batch.items.ids)[live].copy()),
        "labels": torch.from_numpy(batch.labels.astype(np.float32)),
    }


class Ranker:
    def __init__(self, ranker, encoding, settings, managed):
        adagrad = EmbOptimType.EXACT_ADAGRAD, settings.embedding_learning_rate, managed
        self.embeddings = Embedding(ranker.embeddings, *adagrad)
        self.tower_embeddings = Embedding(ranker.tower_embeddings, *adagrad)
        self.memory = Embedding(ranker.item_memory, EmbOptimType.EXACT_SGD, 1.0, managed)
        self.user_columns = 1 + len(encoding.context)
        self.weights = {
            ".".join(path): torch.tensor(np.asarray(value[...]), requires_grad=True)
            for path, value in nnx.to_flat_state(nnx.state(ranker, nnx.Param))
        }
        self.adam = torch.optim.Adam(self.weights.values(), settings.learning_rate, fused=True)

    def __call__(self, batch):
        weights, labels, known = self.weights, batch["labels"], batch["known"]
        pooled = self.tower_embeddings.pooled(*batch["tower"]) / batch["tower_columns"].sqrt()
        hidden = linear(weights, "item_tower.hidden", pooled).relu()
        rows = pooled + volume(weights, "item_tower.volume") * linear(
            weights, "item_tower.output", hidden
        )
        parts = self.embeddings.pooled(*batch["columns"]).unflatten(0, (-1, len(labels)))
        cached = rounded(rows[: len(labels)])
        logits, loss = self.head(parts.transpose(0, 1), known, cached, labels)
        self.adam.zero_grad()
        (loss + self.memory.writeback_loss(batch["items"], rows)).backward()
        self.adam.step()
        return logits.detach()

    def head(self, parts, known, cached, labels):
        """The logits and the loss, for always-on columns that the tower has too."""
        weights, split, count = self.weights, self.user_columns, labels.shape[1]
        stand_ins = torch.cat([weights["head.unknown_user"], weights["head.unknown_item"]])
        parts = torch.where(known[..., None], parts, stand_ins)
        sizes = torch.tensor([count, cached.shape[1]])
        of_user = torch.stack([volume(weights, "user_id")[0], torch.tensor(1.0)])
        user = damped(parts[:, 0], of_user.repeat_interleave(sizes)) + parts[:, 1:split].sum(1)
        item = damped(parts[:, split], volume(weights, "item_id").repeat_interleave(sizes))
        item = item + torch.cat([cached @ weights["head.cached_logits"][1], cached], dim=1)
        u, v = user[:, count:], item[:, count:]
        hidden = (linear(weights, "head.user", u) + v @ weights["head.item.kernel"]).relu()
        logits = user[:, :count] + item[:, :count] + linear(weights, "head.output", hidden)
        logits = logits + weights["head.bias"] + (u * v) @ weights["head.dot"]

        gains = 1 + weights["head.miss_gain"] * known[:, split + 1 :, None]
        change = stand_ins[split] + (parts[:, split + 1 :] * gains).sum(1) - item.detach()
        is_column = torch.ones(len(stand_ins))
        is_column[[0, split]] = 0
        distances = (parts.detach() - stand_ins).square().sum(2) * known * is_column
        log_loss = functools.partial(functional.binary_cross_entropy_with_logits, reduction="sum")
        missed = log_loss(logits.detach() + change[:, :count], labels)
        for_misses = 0.5 * missed + 0.025 * change[:, count:].square().sum()
        return logits, log_loss(logits, labels) + for_misses + 0.0015 * distances.sum()


def rounded(rows):
    """The rows as an int8 cache returns them, with the gradient going straight through."""
    exact = rows.detach()
    scales = exact.abs().amax(dim=1, keepdim=True).clamp(min=1e-30) / 127
    return rows + ((exact / scales).round() * scales - exact)


def volume(weights, name):
    return 1 + (10 * weights[f"{name}.level"]).tanh()


def damped(rows, factors):
    return rows.detach() * factors + (rows - rows.detach())


def linear(weights, name, x):
    return torch.addmm(weights[f"{name}.bias"], x, weights[f"{name}.kernel"])
