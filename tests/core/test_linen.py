import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import jmemlayer as jml
from jmemlayer import linen, serving
from support.tables import assert_in_place

RNG = np.random.default_rng(0)
BATCH = {
    "user": jml.int64([1, 2, 1, -1]),
    "item": jml.int64(np.arange(4) + 2**40),
    "x": RNG.normal(size=(4, 3)).astype(np.float32),
    "pool": jml.int64([7, 8, 9, 10]),
}
POOL, USERS = BATCH["pool"], {"optimizer": optax.adagrad(0.5), "init_scale": 1.0}
KEY = jax.random.key(0)


class Compact(nn.Module):
    capacity: int = 64
    mesh: jax.sharding.Mesh | None = None

    @nn.compact
    def __call__(self, batch, train=True):
        tower = nn.Dense(2, name="tower")
        memory = linen.MemoryLayer(self.capacity, 2, mesh=self.mesh, name="memory")
        users = linen.HashEmbedding(self.capacity, 2, **USERS, mesh=self.mesh, name="users")
        if train:
            memory.write(batch["pool"], tower(-batch["x"]), background=True)
        item = memory(batch["item"], tower(batch["x"]), deterministic=not train)
        return (users(batch["user"], deterministic=not train) * item).sum(axis=1)


class WithSetup(nn.Module):
    def setup(self):
        self.tower, self.memory = nn.Dense(2), linen.MemoryLayer(64, 2)
        self.users = linen.HashEmbedding(64, 2, optimizer=optax.adagrad(0.5), init_scale=1.0)

    def __call__(self, batch):
        self.memory.write(batch["pool"], self.tower(-batch["x"]), background=True)
        item = self.memory(batch["item"], self.tower(batch["x"]))
        return (self.users(batch["user"]) * item).sum(axis=1)


class Twin(nnx.Module):
    def __init__(self, params):
        self.tower, self.memory = nnx.Linear(3, 2, rngs=nnx.Rngs(0)), jml.MemoryLayer(64, 2)
        self.users = jml.HashEmbedding(64, 2, **USERS)
        nnx.update(self, jax.tree.map(jnp.copy, flax.core.unfreeze(params)))

    def __call__(self, batch):
        self.memory.write(batch["pool"], self.tower(-batch["x"]), background=True)
        item = self.memory(batch["item"], self.tower(batch["x"]))
        return (self.users(batch["user"]) * item).sum(axis=1)


def loss_of(model):
    return lambda variables, batch: jnp.sin(model.apply(variables, batch)).mean()


def step_of(model, **options):
    return jax.jit(linen.value_and_grad(loss_of(model), **options), donate_argnums=0)


def layer(variables, name):
    return variables["tables"][name]["layer"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "container", "options"),
    [
        (Compact(), dict, {}),
        (WithSetup(), flax.core.freeze, {"loss_scale": 8.0, "microbatches": 2}),
        (Compact(mesh=jax.sharding.Mesh(jax.devices("cpu")[:2], "x")), dict, {"now": 9}),
    ],
    ids=["compact", "setup-frozen-microbatches", "mesh"],
)
def test_it_trains_as_the_nnx_layers_do(model, container, options):
    variables = container(model.init(KEY, BATCH))
    assert [layer(variables, name).table.size for name in ("memory", "users")] == [0, 0]
    twin, step = Twin(variables["params"]), step_of(model, **options)
    twin_step = nnx.jit(jml.value_and_grad(lambda m, batch: jnp.sin(m(batch)).mean(), **options))
    for _ in range(3):
        (loss, grads), variables = step(variables, BATCH)
        expected, twin_grads = twin_step(twin, BATCH)
        np.testing.assert_allclose(loss, expected, atol=1e-6)
        np.testing.assert_allclose(
            grads["tower"]["kernel"], twin_grads["tower"]["kernel"][...], atol=1e-6
        )
    assert jax.tree.structure(grads) == jax.tree.structure(variables["params"])
    for name, size in ("memory", 8), ("users", 3):
        ours, theirs = layer(variables, name).table.items(), getattr(twin, name).table.items()
        assert len(ours.ids) == size and ours.last_written.tolist() == theirs.last_written.tolist()
        np.testing.assert_allclose(ours.rows, theirs.rows, atol=1e-6)
    assert jml.metrics(variables)["tables/users/layer"].hits == 3


def test_other_collections_pass_through_and_the_callers_variables_are_left_alone():
    class Normed(nn.Module):
        @nn.compact
        def __call__(self, batch):
            x = nn.Dropout(0.5, deterministic=False)(nn.BatchNorm(False)(batch["x"]))
            return linen.MemoryLayer(64, 3, name="memory")(batch["item"], x)

    def loss(variables):
        rows, changed = Normed().apply(variables, BATCH, rngs=KEY, mutable="batch_stats")
        return rows.sum(), (rows, changed)

    before = jax.jit(Normed().init)(KEY, BATCH)
    ((_, (rows, changed)), _), after = linen.value_and_grad(loss, has_aux=True)(before)
    np.testing.assert_array_equal(layer(after, "memory").read(BATCH["item"]).rows, rows)
    assert changed["batch_stats"]["BatchNorm_0"]["mean"].all()
    assert after.keys() == before.keys() and layer(before, "memory").table.size == 0


def test_a_model_with_no_params_skipped_steps_and_committing():
    tags = linen.HashEmbedding(64, 2)
    variables = tags.init(KEY, POOL)

    def loss(variables, scale):
        return tags.apply(variables, POOL, offsets=[0, 1, 3], pooling="sum").sum() + scale

    step = jax.jit(linen.value_and_grad(loss, skip_if=lambda loss, grads: loss > 100))
    assert [step(variables, x)[1]["tables"]["layer"].table.size for x in (1e3, 0.0)] == [0, 3]

    model = Compact()
    _, variables = jax.jit(linen.committing(model.apply))(model.init(KEY, BATCH), BATCH)
    assert [layer(variables, name).table.size for name in ("memory", "users")] == [8, 0]


def test_a_step_holds_nothing_of_a_tables_size():
    model = Compact(capacity=2**23)
    variables = jax.eval_shape(model.init, KEY, BATCH)
    table_bytes = sum(layer(variables, name).spec.shard_bytes for name in ("memory", "users"))
    assert_in_place(step_of(model).lower(variables, BATCH).compile(), table_bytes, 2**23)


MODEL, LOSS = Compact(), loss_of(Compact())


@pytest.mark.parametrize(
    "drop",
    [
        lambda variables: MODEL.apply(variables, BATCH),
        lambda variables: MODEL.apply(variables, BATCH, mutable=True),
        lambda variables: jax.grad(lambda p: LOSS(variables | {"params": p}, BATCH))(
            variables["params"]
        ),
        jax.jit(lambda variables: linen.value_and_grad(LOSS)(variables, BATCH)[0]),
        jax.jit(lambda variables: (linen.value_and_grad(LOSS)(variables, BATCH)[0], variables)),
        lambda variables: linen.value_and_grad(lambda _: LOSS(variables, BATCH))(variables),
        lambda variables: linen.value_and_grad(loss_of(nn.remat(Compact)()))(variables, BATCH),
    ],
    ids=["apply", "mutable", "grad", "not_returned", "old_returned", "closed_over", "remat"],
)
def test_a_write_is_never_dropped_silently(drop):
    with pytest.raises(jml.DroppedWriteError):
        drop(MODEL.init(KEY, BATCH))


def test_tabulate_shows_the_tables():
    assert MODEL.tabulate(KEY, BATCH, console_kwargs={"width": 200}).count("float32[64,2]") == 2


def test_the_params_alone_are_refused():
    with pytest.raises(TypeError, match="not only the params"):
        linen.value_and_grad(LOSS)(MODEL.init(KEY, BATCH)["params"], BATCH)


def test_tables_ride_in_flaxs_and_orbaxs_checkpoints(tmp_path):
    step, fresh = step_of(MODEL), MODEL.init(KEY, BATCH)
    _, trained = step(MODEL.init(KEY, BATCH), BATCH)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", trained)
        checkpointer.wait_until_finished()
        by_orbax = checkpointer.restore(tmp_path / "state", fresh)
    by_flax = flax.serialization.from_bytes(fresh, flax.serialization.to_bytes(trained))
    losses = [step(variables, BATCH)[0][0] for variables in (trained, by_orbax, by_flax, fresh)]
    assert losses[0] == losses[1] == losses[2] != losses[3]


def score(variables, inputs):
    return MODEL.apply(variables, inputs | {"x": jnp.zeros((1, 3))}, train=False)


@pytest.mark.slow
def test_it_publishes_and_streams_to_a_following_predictor(tmp_path):
    variables, request = MODEL.init(KEY, BATCH), {"user": BATCH["user"][:1], "item": BATCH["item"]}

    @jax.jit(donate_argnums=0)
    def step(variables):
        return linen.value_and_grad(LOSS)(variables, BATCH)[1]

    options = {"per_request": ["user"], "snapshot_interval": 3600}
    with (
        serving.Streamer(tmp_path, variables, score, request, **options) as streamer,
        serving.Predictor.follow(tmp_path, warm_up=False) as live,
    ):
        assert not live.predict(request).any()
        for _ in range(3):
            variables = step(variables)
            streamer.update(variables)
        layer(variables, "memory").delete(BATCH["item"][:1])
        assert streamer.flush(variables, timeout=120)
        assert live.wait_for(streamer.stats().position, timeout=120)
        with jml.as_served():
            expected = score(variables, request)
        assert (expected != 0).tolist() == [False, True, True, True]
        np.testing.assert_allclose(live.predict(request), expected, rtol=1e-5)
        assert (streamer.stats().snapshots, streamer.stats().errors) == (1, 0)
    published = serving.Predictor.load(tmp_path)
    assert not published.manifest.parameters  # The tower is left out.
    np.testing.assert_allclose(published.predict(request), expected, rtol=1e-5)


@pytest.mark.parametrize("model", [lambda: MODEL, lambda: {"cache": jml.Table.create(8, 2)}])
def test_publishing_a_module_or_a_bare_table_shows_the_fix(model, tmp_path):
    def read(model, inputs):
        return model["cache"].read(inputs["item"]).rows

    with pytest.raises(TypeError, match="variables of a Linen one"):
        serving.publish(tmp_path, model(), read, {"item": BATCH["item"]})
