"""What a run keeps on the host, as named arrays that nest by prefix."""

import numpy as np

from jmemlayer.storage.processes import Arrays


def prefixed(prefix: str, arrays: Arrays, separator: str = "/") -> dict[str, np.ndarray]:
    return {f"{prefix}{separator}{name}": array for name, array in arrays.items()}


def under(prefix: str, arrays: Arrays, separator: str = "/") -> dict[str, np.ndarray]:
    """The inverse of `prefixed`."""
    start = prefix + separator
    return {k.removeprefix(start): v for k, v in arrays.items() if k.startswith(start)}
