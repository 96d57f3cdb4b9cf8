"""Aliases for NumPy array types, and batching."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

AnyArray = NDArray[Any]
BoolArray = NDArray[np.bool_]
Float32Array = NDArray[np.float32]
Float64Array = NDArray[np.float64]
IndexArray = NDArray[np.int64]
StringArray = NDArray[Any]  # fixed-width `np.str_`, or `StringDType`


def split_into_batches[T: np.generic](array: NDArray[T], batch_size: int) -> list[NDArray[T]]:
    """Split `array` into views of `batch_size` rows. The last may be shorter, or empty if alone."""
    return np.split(array, range(batch_size, len(array), batch_size))
