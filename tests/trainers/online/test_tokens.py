"""`embed_columns` on every kind of column."""

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jmemlayer as jml
from jmemlayer.trainers import Feature, embed_columns


def test_columns_of_any_widths_give_their_weighted_rows_in_order():
    rng = np.random.default_rng(0)
    embedding, rows = jml.HashEmbedding(128, 3), rng.normal(size=(50, 3)).astype(np.float32)
    embedding.load(embedding.table.write(np.arange(50), rows)[0])
    ids = [rng.integers(50, size=(6, width)) for width in (2, 300, 1, 2, 9, 1)]
    weights = [(rng.random(x.shape) * (x % 3 > 0)).astype(np.float32) for x in ids]
    columns = [{"ids": jml.int64(x), "weights": w} for x, w in zip(ids, weights, strict=True)]
    expected = [np.einsum("nt,ntd->nd", w, rows[x]) for x, w in zip(ids, weights, strict=True)]
    embedded = nnx.jit(embed_columns)(embedding, columns)
    np.testing.assert_allclose(embedded, np.stack(expected, axis=1), atol=1e-4)


def test_each_vector_learns_a_matrix_of_its_own_and_an_absent_one_gives_zeros():
    rng = np.random.default_rng(0)
    values, matrices = rng.normal(size=(2, 64, 5)), rng.normal(0, 0.3, (2, 5, 3))
    columns = [
        Feature(name, "vector", length=5).encode([None, *vectors[1:].tolist()])
        for name, vectors in zip("ab", values, strict=True)
    ]
    values[:, 0] = 0
    wanted = np.einsum("cnw,cwd->ncd", values, matrices)

    @nnx.jit(donate_argnums=0)
    def step(embedding):
        def loss(embedding):
            rows = embed_columns(embedding, columns)
            return jnp.square(rows - wanted).sum(), rows

        return jml.value_and_grad(loss, has_aux=True)(embedding)[0][1]

    embedding = jml.HashEmbedding(64, 3, optimizer=optax.sgd(0.005))
    *_, rows = (step(embedding) for _ in range(40))
    np.testing.assert_allclose(rows, wanted, atol=0.01)
    assert not rows[0].any() and embedding.table.size == 10
