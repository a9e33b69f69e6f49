import numpy as np
import pytest

import jmemlayer as jml

PREFIX = "_managed_collision_collection._managed_collision_modules"


def state_dict(name="items"):
    """Full but for one slot, under the names that TorchRec 1.8 gives."""
    ids = np.arange(1000)[:, None] * 2**50 - 1
    return {
        f"{PREFIX}.{name}._hash_zch_identities": ids,
        f"{PREFIX}.{name}._hash_zch_metadata": np.arange(1000, dtype=np.int32)[:, None] + 490_000,
        f"{PREFIX}.{name}._hash_zch_runtime_meta": np.hstack([~ids, ids // 3]),
        f"_embedding_module.embeddings.{name}.weight": np.arange(2000.0).reshape(1000, 2),
    }


def test_ids_rows_features_and_deadlines_carry_over():
    ids, hours, features, rows = state_dict().values()
    both = state_dict() | state_dict("old_items")
    table = jml.from_torchrec(both, "items", eviction=jml.TTL(24 * 3600))
    out, items = table.read(ids[:, 0]), table.items()
    assert out.found.tolist() == [False] + [True] * 999  # -1 is TorchRec's empty slot.
    np.testing.assert_array_equal(out.rows[1:], rows[1:])
    np.testing.assert_array_equal(np.asarray(out.features)[1:], features[1:])
    written = items.last_written[np.argsort(items.ids)]
    np.testing.assert_array_equal(written, (hours[1:, 0] - 24) * 3600)
    assert table.clock == written[-1]


def test_what_would_lose_entries_or_mix_tables_is_refused():
    with pytest.raises(ValueError, match="name the table"):
        jml.from_torchrec(state_dict() | state_dict("users"))
    with pytest.raises(KeyError, match="users"):
        jml.from_torchrec(state_dict(), "users")
    with pytest.raises(ValueError, match="487 of 999 entries were not placed"):
        jml.from_torchrec(state_dict(), capacity=512, max_probe=512)
    with pytest.raises(TypeError, match="raw IDs"):
        jml.from_torchrec({name: array.astype(np.int32) for name, array in state_dict().items()})
