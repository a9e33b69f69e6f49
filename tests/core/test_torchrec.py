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


@pytest.mark.parametrize("options", [{}, {"ttl_hours": 24}])
def test_what_is_written_after_an_lru_import_outlives_it(options):
    hour = 490_000
    state = {
        "_hash_zch_identities": np.arange(4)[:, None],
        "_hash_zch_metadata": np.int32([[-1], [-3], [0], [-2]]) + hour + 24,  # As LRU stores them.
        "weight": np.ones((4, 2)),
    }
    table = jml.from_torchrec(state, capacity=8, **options)
    assert table.clock <= hour * 3600
    evicted = []
    for new in range(100, 109):
        table, report = table.write(np.array([new]), np.ones((1, 2)), now=hour * 3600 + new)
        evicted += np.asarray(report.evicted_ids)[report.evicted].tolist()
    assert evicted == [1, 3, 0, 2, 100]


@pytest.mark.parametrize("policy", [jml.LRU(), None, jml.TTL(60), jml.TTL({"a": 60, "b": 10**6})])
def test_torchrecs_ttl_gives_the_true_times_under_any_policy(policy):
    _, hours, _, _ = state_dict().values()
    table = jml.from_torchrec(state_dict(), ttl_hours=24, eviction=policy)
    items = table.items()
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
    with pytest.raises(ValueError, match="ttl_hours"):
        jml.from_torchrec(state_dict(), ttl_hours=-1)
    with pytest.raises(TypeError, match="raw IDs as int64"):
        jml.from_torchrec({name: array.astype(np.int32) for name, array in state_dict().items()})
