"""Arrays whose rows differ in shape, such as each row's images."""

from collections.abc import Sequence

import numpy as np


def ragged(rows: Sequence[np.ndarray]) -> np.ndarray:
    """One entry a row. It slices and concatenates like the other arrays of a batch."""
    array = np.empty(len(rows), dtype=object)
    for index, row in enumerate(rows):  # At once, numpy would stack rows of equal shape.
        array[index] = row
    return array


def is_ragged(array: np.ndarray) -> bool:
    return array.dtype == object
