import contextlib
import types

import pytest

from jmemlayer.jax_internals import audit, callback, exporting, ordering, self_test, tracing


def test_every_assumption_holds_on_this_jax():
    self_test.run()


@pytest.mark.parametrize(
    ("module", "name", "changed", "assumption"),
    [
        (audit, "_DONATED", ("renamed",), "which tables are donated"),
        (audit, "_positions", lambda *_: [], "reaches its check"),
        (tracing, "find_top_trace", lambda _: types.SimpleNamespace(), "shows autodiff"),
        (callback, "hand_over", lambda *_, **__: None, "declares no effect"),
        (ordering, "_same_trace", lambda *_: True, "tell their traces apart"),
        (exporting, "without_locations", contextlib.nullcontext, "lose its paths"),
        (exporting, "partial_eval", None, "unused inputs.*AttributeError"),
    ],
)
def test_it_names_an_assumption_that_no_longer_holds(
    monkeypatch, module, name, changed, assumption
):
    monkeypatch.setattr(module, name, changed)
    with pytest.raises(RuntimeError, match=f"(?s)cannot be trusted on jax .*{assumption}"):
        self_test.run()
