import contextlib
import types

import jax
import jax.numpy as jnp
import pytest

from jmemlayer.jax_internals import audit, callback, exporting, ordering, queues, self_test, tracing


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


def test_a_program_that_is_set_aside_does_not_wait_for_an_earlier_one():
    matrix = jnp.full((256, 256), 0.001)
    long = jax.jit(lambda x, n: jax.lax.fori_loop(0, n, lambda _, y: jnp.sin(y @ y), x @ x))
    short = jax.jit(lambda x: x @ x)
    jax.block_until_ready([long(matrix, 1), short(matrix)])
    running = long(matrix, 2000)  # About a thousand times the work.
    with queues.aside():
        short(matrix).block_until_ready()
    assert not running.is_ready()
    running.block_until_ready()
