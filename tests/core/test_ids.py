import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jmemlayer as jml
from support.tables import EDGE_IDS


@pytest.mark.parametrize("x64", [False, True])
def test_every_bit_survives_jit(x64):
    with jax.enable_x64(x64):
        assert (
            np.asarray(jax.jit(lambda ids: ids[::-1])(jml.int64(EDGE_IDS))).tolist()
            == EDGE_IDS[::-1]
        )


def test_device_int64_is_accepted_under_x64():
    with jax.enable_x64():
        assert np.asarray(jax.jit(jml.int64)(jnp.array(EDGE_IDS))).tolist() == EDGE_IDS


@pytest.mark.parametrize("values", [[-1, 2**63], np.array([2**64 - 1, 2**63], np.uint64)])
def test_unsigned_values_keep_their_bits(values):
    assert np.asarray(jml.int64(values)).tolist() == [-1, -(2**63)]


def test_it_behaves_like_an_array():
    values = np.array(EDGE_IDS).reshape(2, 4).T  # Not contiguous.
    ids = jml.int64(values)
    assert (ids.shape, ids.ndim, len(ids)) == ((4, 2), 2, 4)
    for index in 1, (..., 0), (slice(1, 3), None), np.array([3, 0]):
        np.testing.assert_array_equal(np.asarray(ids[index]), values[index])
    np.testing.assert_array_equal(np.asarray(jax.jit(lambda i: ids[i])(2)), values[2])
    np.testing.assert_array_equal(np.asarray(ids.reshape(-1)), values.reshape(-1))
    np.testing.assert_array_equal(np.asarray(jml.concatenate([ids, ids], -1)), np.tile(values, 2))
    np.testing.assert_array_equal(ids == jml.int64(1), values == 1)
    assert np.asarray(jml.int64([])).shape == (0,)


def test_it_does_not_alias_its_source():
    values = np.array([1, 2])
    ids = jml.int64(values)
    values[0] = 9
    assert np.asarray(ids).tolist() == [1, 2]


def test_from_int32_extends_the_sign():
    assert np.asarray(jml.Int64.from_int32(jnp.int32([-2, 3]))).tolist() == [-2, 3]
    assert np.asarray(jml.Int64.from_int32(jnp.uint32([2**32 - 1]))).tolist() == [2**32 - 1]


@pytest.mark.parametrize(
    ("values", "error"),
    [
        (np.array([1.0]), TypeError),
        (np.array([True]), TypeError),
        (["7"], TypeError),
        ([1, None], TypeError),
        ([2**64], ValueError),
    ],
)
def test_what_is_not_an_integer_is_refused(values, error):
    with pytest.raises(error):
        jml.int64(values)


def test_what_jit_has_truncated_is_refused_with_the_fix():
    table, ids = jml.Table.create(8, 1), np.array([2**40 + 5])
    for function in table.read, jml.int64:
        with pytest.raises(TypeError, match=r"truncated.*jml\.int64"):
            jax.jit(function)(ids)
    with pytest.raises(TypeError, match="truncated"):
        table.read(np.asarray(jnp.asarray(ids)))
