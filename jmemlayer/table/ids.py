"""64-bit integers that survive `jit`, which silently truncates int64 unless x64 is on."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_TEXT_HINT = ". For text IDs use jmemlayer.serving.encode_ids, which gives the server's keys."


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Int64:
    """An array of 64-bit integers that `jit` cannot truncate. Make one with `int64`.

    It supports indexing, `==` and `np.asarray`.
    """

    words: Any  # uint32[..., 2], with the low word first.

    @classmethod
    def from_int32(cls, values: jax.Array) -> Int64:
        """Widens `values` that are known to fit 32 bits, such as the result of `jnp.arange`."""
        if not jnp.issubdtype(values.dtype, jnp.integer) or values.dtype.itemsize > 4:
            raise TypeError(f"expected integers of at most 32 bits, not {values.dtype}")
        high = jnp.where(values < 0, jnp.uint32(0xFFFFFFFF), jnp.uint32(0))
        return cls(jnp.stack([values.astype(jnp.uint32), high], axis=-1))

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the array of integers."""
        return tuple(self.words.shape[:-1])

    @property
    def ndim(self) -> int:
        """The number of its axes."""
        return len(self.shape)

    def reshape(self, *shape: Any) -> Int64:
        """Returns the same integers in another `shape`, as NumPy's `reshape` does."""
        sizes = self.words[..., 0].reshape(*shape).shape  # Resolves a -1.
        return Int64(self.words.reshape(*sizes, 2))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of a scalar Int64")
        return self.shape[0]

    def __iter__(self) -> Any:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: Any) -> Int64:
        index = index if isinstance(index, tuple) else (index,)
        on_device = any(isinstance(part, jax.Array) for part in index)
        words = jnp.asarray(self.words) if on_device else self.words
        return Int64(words[(*index, slice(None))])

    def __eq__(self, other: object) -> Any:
        return (self.words == as_int64(other, "the other operand").words).all(axis=-1)

    def __ne__(self, other: object) -> Any:
        return ~(self == other)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        values = np.ascontiguousarray(self.words).view(np.int64)[..., 0]
        return np.array(values, dtype=dtype, copy=copy)

    def __repr__(self) -> str:
        if isinstance(self.words, np.ndarray | jax.Array) and not isinstance(
            self.words, jax.core.Tracer
        ):
            return f"Int64({np.asarray(self)})"
        return f"Int64(words={self.words!r})"


def int64(values: Any) -> Int64:
    """Wraps IDs so that `jit` cannot cut them to 32 bits. Call it outside `jit`.

    Args:
        values: An array or a nested list of integers. Values from 2**63 up keep their bits, and
            read back as negative.

    Example:
        >>> np.asarray(jax.jit(lambda ids: ids)(int64([2**40 + 5, 5])))
        array([1099511627781,             5])
    """
    if isinstance(values, Int64):
        return values
    if not hasattr(values, "dtype") or values.dtype == object:
        values = _from_python(values)
    if not jnp.issubdtype(values.dtype, jnp.integer):
        hint = _TEXT_HINT if getattr(values.dtype, "kind", "") in ("U", "S", "T") else ""
        raise TypeError(f"IDs and features must be integers, not {values.dtype}{hint}")
    if isinstance(values, jax.Array):
        _refuse_truncated(values, "this array")
        return Int64(lax.bitcast_convert_type(values, jnp.uint32))
    return Int64(np.asarray(values).astype(np.int64, order="C")[..., None].view(np.uint32))


def as_int64(values: Any, name: str) -> Int64:
    """`values` for a function of the library, which takes only what is certain to be whole."""
    if hasattr(values, "dtype") and jnp.issubdtype(values.dtype, jnp.integer):
        _refuse_truncated(values, name)
    return int64(values)


def concatenate(arrays: Iterable[Int64], axis: int = 0) -> Int64:
    """Joins arrays of IDs, as `jnp.concatenate` does.

    Args:
        arrays: The `Int64`s to join.
        axis: The axis along which to join them.

    Example:
        >>> np.asarray(concatenate([int64([1, 2]), int64([2**40])])).tolist()
        [1, 2, 1099511627776]
    """
    words = [as_int64(array, "each array").words for array in arrays]
    return Int64(jnp.concatenate(words, axis - 1 if axis < 0 else axis))


def _refuse_truncated(values: Any, name: str) -> None:
    if values.dtype.itemsize < 8:
        raise TypeError(
            f"{name} has dtype {values.dtype}, so it may have been truncated: JAX cuts int64 to 32"
            " bits without a word. Wrap the NumPy array before it reaches jit or jnp, as in"
            " `ids = jml.int64(np_ids)`. If the values are known to fit 32 bits, use"
            " `jml.Int64.from_int32(values)`."
        )


def _from_python(values: Any) -> np.ndarray:
    # NumPy would round a list that holds both -1 and 2**63 to float64.
    objects = np.array(values, dtype=object)
    for value in objects.flat:
        if not isinstance(value, numbers.Integral) or isinstance(value, bool):
            hint = _TEXT_HINT if isinstance(value, str | bytes) else ""
            raise TypeError(f"IDs and features must be integers, not {value!r}{hint}")
        if not -(2**63) <= int(value) < 2**64:
            raise ValueError(f"{value} does not fit 64 bits")
    unsigned = [int(value) % 2**64 for value in objects.flat]
    return np.array(unsigned, np.uint64).reshape(objects.shape)
