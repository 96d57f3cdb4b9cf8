"""The models that ship with reptile, and the resolution of a model's name or path."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from reptile.data.encoder.weights import load_trainable_arrays, load_trainable_vector
from reptile.data.fingerprints import Fingerprints
from reptile.data.migrations import open_migrated
from reptile.errors import UserError
from reptile.modeling.calibration import Calibration
from reptile.system.arrays import Float32Array
from reptile.system.files import AnyPath, PathLike, resolve_path

MODEL_FILE = "model.h5"
HANDWRITING_PATH = Path(__file__).parents[1] / "models" / "handwriting.h5"
CORRECTION_PATH = HANDWRITING_PATH.with_name("correction.h5")
CORRECTION_RANK = 48

ENCODER_MODEL_NAMES = ("photographs", "dinov2-small")  # with and without the correction
DEFAULT_MODEL_NAMES = {"ink": "handwriting", "photo": "photographs"}
# Between the values that the validation classes of several photo data sets gave.
ENCODER_CALIBRATION = Calibration(temperatures={1: 1.3, 5: 1.5}, mean_similarity=0.73)


def is_builtin_model(path: PathLike | None, *names: str) -> bool:
    """Return whether `path` is one of `names`, and no run directory of the user's has that name."""
    return str(path) in names and not Path(str(path), MODEL_FILE).exists()


def resolve_model_path(path: PathLike | None) -> AnyPath:
    """Return the model file for a path, a run directory, "handwriting" or None.

    Raises:
        UserError: If `path` is a directory without a finished model.
    """
    if not path or is_builtin_model(path, "handwriting"):
        return HANDWRITING_PATH
    resolved = resolve_path(path)
    if not resolved.is_dir():
        return resolved
    if not (resolved / MODEL_FILE).exists():
        raise UserError(
            f"{resolved} has no {MODEL_FILE}. Finish the run, or pass one of its checkpoints."
        )
    return resolved / MODEL_FILE


def load_encoder_weights(name: str) -> tuple[Float32Array, Fingerprints]:
    """Load the encoder's trainable blocks.

    Args:
        name: "dinov2-small" for the published weights, or "photographs" to add the low-rank
            correction that meta-training found.

    Returns:
        The flat weights, and the fingerprints of the classes that they were meta-trained on.
    """
    weights = load_trainable_vector()
    if name != "photographs":
        return weights, np.zeros(0, np.uint64)
    with open_migrated(CORRECTION_PATH, "correction") as file:
        for key, variable in _iterate_variables(weights):
            if variable.ndim == 1:
                variable += file.read_array(key)
            else:  # in float64, so that the result does not depend on the BLAS summation order
                left = file.read_array(f"{key}_left").astype(np.float64)
                right = file.read_array(f"{key}_right").astype(np.float64)
                variable += left @ right
        return weights, file.read_array("marks")


def compress_correction(weights: Float32Array) -> dict[str, NDArray[np.float16]]:
    """Compress the difference between `weights` and the published encoder.

    Returns:
        By HDF5 name, each kernel's difference as two low-rank factors, and each vector's whole.
    """
    arrays = {}
    for key, difference in _iterate_variables(weights - load_trainable_vector()):
        if difference.ndim == 1:
            arrays[key] = difference
            continue
        left, singular_values, right = np.linalg.svd(difference, full_matrices=False)
        roots = np.sqrt(singular_values[:CORRECTION_RANK])
        arrays[f"{key}_left"] = left[:, :CORRECTION_RANK] * roots
        arrays[f"{key}_right"] = roots[:, None] * right[:CORRECTION_RANK]
    return {key: array.astype(np.float16) for key, array in arrays.items()}


def _iterate_variables(weights: Float32Array) -> Iterator[tuple[str, Float32Array]]:
    """Yield the HDF5 name and a writable view of each variable in the flat `weights`."""
    offset = 0
    for index, array in enumerate(load_trainable_arrays()):
        yield f"{index:02}", weights[offset : offset + array.size].reshape(array.shape)
        offset += array.size
