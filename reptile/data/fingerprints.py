"""Content hashes by which a model recognizes its training examples under any name.

A fingerprint hashes an example's basic preprocessing, which never changes. Segmentation can
therefore improve without invalidating the fingerprints in saved models.
"""

import hashlib
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from reptile.data.class_index import ClassIndex
from reptile.system.arrays import AnyArray, BoolArray

Fingerprints = NDArray[np.uint64]

_FINGERPRINTS_PER_CLASS = 3


def compute_fingerprints(rows: Iterable[AnyArray]) -> Fingerprints:
    """Return the first 64 bits of the SHA-256 of each row's bytes, shape (rows,)."""
    digests = b"".join(hashlib.sha256(row.tobytes()).digest()[:8] for row in rows)
    return np.frombuffer(digests, "<u8")


def select_class_fingerprints(fingerprints: Fingerprints, class_index: ClassIndex) -> Fingerprints:
    """Select the fingerprints that a model keeps of its training classes.

    Args:
        fingerprints: One for each row, shape (rows,).
        class_index: The classes to select from.

    Returns:
        The sorted, unique fingerprints of the first few rows of each class.
    """
    offsets = np.minimum(np.arange(_FINGERPRINTS_PER_CLASS), class_index.sizes[:, None] - 1)
    return np.unique(fingerprints[class_index.rows[class_index.starts[:, None] + offsets]])


def find_known_classes(
    fingerprints: Fingerprints, class_index: ClassIndex, known_fingerprints: Fingerprints
) -> BoolArray:
    """Find the classes that a model was trained on.

    Args:
        fingerprints: One for each row, shape (rows,).
        class_index: The classes to test.
        known_fingerprints: The model's fingerprints.

    Returns:
        Whether any row of each class has a known fingerprint, shape (classes,).
    """
    if len(class_index) == 0:
        return np.zeros(0, bool)
    is_known = np.isin(fingerprints[class_index.all_rows], known_fingerprints)
    return np.logical_or.reduceat(is_known, class_index.sizes.cumsum() - class_index.sizes)
