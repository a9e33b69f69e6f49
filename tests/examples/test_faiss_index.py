import runpy
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


@pytest.mark.slow
def test_a_faiss_index_follows_a_new_item_a_rollback_and_a_deletion():
    nearest = runpy.run_path(Path(__file__).parents[2] / "examples/faiss_index.py")["main"]()
    old, new = nearest["at the start"], 2**40
    assert 0 <= old < 2000 and list(nearest.values()) == [old, new, old, new, old]
