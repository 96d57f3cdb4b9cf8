"""The published weights of DINOv2 (Oquab et al., 2023): their download and their layout."""

import hashlib
import logging
import os
from functools import cache
from pathlib import Path

import numpy as np

from reptile.data.input_spec import InputSpec
from reptile.errors import UserError
from reptile.system.arrays import Float32Array

logger = logging.getLogger(__name__)

REPOSITORY = "facebook/dinov2-small"
WEIGHTS_FILE = "model.safetensors"
WEIGHTS_SHA256 = "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1"
PINNED_REVISION = "ed25f3a31f01632728cabb09d1542f84ab7b0056"  # a commit that has this file
_REPOSITORY_URL = f"https://huggingface.co/{REPOSITORY}"
_WEIGHTS_URL = f"{_REPOSITORY_URL}/resolve/{PINNED_REVISION}/{WEIGHTS_FILE}"

IMAGE_SIZE = 224  # pixels
PATCH_SIZE = 14  # pixels
GRID_SIZE = IMAGE_SIZE // PATCH_SIZE
HIDDEN_SIZE = 384
HEAD_COUNT = 6
FROZEN_BLOCKS = range(9)
TRAINABLE_BLOCKS = range(9, 12)
TOKEN_SPEC = InputSpec(kind="photo", shape=(1 + GRID_SIZE**2, HIDDEN_SIZE), encoder="dinov2-small")


def fetch_weights_file() -> Path:
    """Find the weights in `REPTILE_ENCODER` or Hugging Face's cache, or else download them.

    Returns:
        The path of a file whose checksum is `WEIGHTS_SHA256`.

    Raises:
        UserError: If the file is missing, has another checksum, or cannot be downloaded.
    """
    directory = os.environ.get("REPTILE_ENCODER")
    if not directory:
        return _find_cached_weights() or _download_weights()
    path = Path(directory, WEIGHTS_FILE).expanduser()
    if not path.is_file():
        raise UserError(
            f"REPTILE_ENCODER={directory} is a directory without {WEIGHTS_FILE} of {REPOSITORY}."
        )
    if not _has_expected_checksum(path):
        raise UserError(f"{path} is not the published {REPOSITORY}. Replace it with {_WEIGHTS_URL}")
    return path


def load_stem_weights() -> tuple[Float32Array, Float32Array, Float32Array]:
    """Load the patch projection and the position embeddings, resized to `GRID_SIZE`.

    Returns:
        The kernel, shape (PATCH_SIZE² × 3, HIDDEN_SIZE); its bias, shape (HIDDEN_SIZE,); and the
        position embeddings, shape (tokens, HIDDEN_SIZE), of which the first includes the class
        token. All are centered, as `load_block_weights` explains.
    """
    tensors = _select_tensors("embeddings.")
    kernel = tensors["patch_embeddings.projection.weight"].transpose(2, 3, 1, 0)
    bias = tensors["patch_embeddings.projection.bias"]
    class_position, patch_positions = np.split(tensors["position_embeddings"][0], [1])
    published_grid_size = round(len(patch_positions) ** 0.5)
    grid = patch_positions.reshape(published_grid_size, published_grid_size, HIDDEN_SIZE)
    resize_matrix = _make_bicubic_matrix(published_grid_size, GRID_SIZE)
    grid = np.einsum("ya,xb,abw->yxw", resize_matrix, resize_matrix, grid, optimize=True)
    class_token = class_position + tensors["cls_token"][0]
    positions = np.concatenate([class_token, grid.reshape(-1, HIDDEN_SIZE)])
    return (
        _center_features(kernel.reshape(-1, HIDDEN_SIZE)),
        _center_features(bias),
        _center_features(positions),
    )


def load_block_weights(block_indices: range) -> list[Float32Array]:
    """Load the kernels and biases of some transformer blocks.

    Each layer norm's gain and each layer scale is folded into the adjacent dense layer. A layer
    norm ignores a token's mean, so everything that is added to the tokens is centered here. The
    layer norm then reduces to RMS normalization.

    Args:
        block_indices: `FROZEN_BLOCKS` or `TRAINABLE_BLOCKS`.

    Returns:
        Eight arrays for each block, in the order of the variables in `backend.dinov2`.
    """
    attention_layers = [f"attention.attention.{name}" for name in ("query", "key", "value")]
    arrays = []
    for block_index in block_indices:
        tensors = _select_tensors(f"encoder.layer.{block_index}.")
        arrays += _fold_layer_norm(tensors, "norm1", attention_layers)
        arrays += _fold_layer_scale(tensors, "attention.output.dense", "layer_scale1")
        arrays += _fold_layer_norm(tensors, "norm2", ["mlp.fc1"])
        arrays += _fold_layer_scale(tensors, "mlp.fc2", "layer_scale2")
    return arrays


@cache
def load_trainable_arrays() -> list[Float32Array]:
    """Return the arrays of the trainable blocks and the final layer norm. Do not modify them."""
    final_norm = _select_tensors("layernorm.")
    return [*load_block_weights(TRAINABLE_BLOCKS), final_norm["weight"], final_norm["bias"]]


def load_trainable_vector() -> Float32Array:
    """Return `load_trainable_arrays()` as one new vector."""
    return np.concatenate([array.ravel() for array in load_trainable_arrays()])


def _has_expected_checksum(path: Path) -> bool:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == WEIGHTS_SHA256


def _find_cached_weights() -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    for revision in (PINNED_REVISION, "main"):
        path = try_to_load_from_cache(REPOSITORY, WEIGHTS_FILE, revision=revision)
        if isinstance(path, str) and _has_expected_checksum(Path(path)):
            return Path(path)
    return None


def _download_weights() -> Path:
    from huggingface_hub import hf_hub_download

    logger.info("Downloading the photo encoder, once: 88 MB from %s.", _REPOSITORY_URL)
    try:
        revision = _select_revision()
        # The first attempt may only link to a corrupt blob in the cache; the second replaces it.
        for force in (False, True):
            path = Path(
                hf_hub_download(REPOSITORY, WEIGHTS_FILE, revision=revision, force_download=force)
            )
            if _has_expected_checksum(path):
                return path
            path.unlink(missing_ok=True)
    except Exception as error:  # the client raises its own errors and its HTTP library's
        raise _make_download_error(type(error).__name__) from error
    raise _make_download_error("checksum mismatch")


def _select_revision() -> str:
    """Return "main", which every mirror serves, if it has the expected file.

    Without a network this raises at once, whereas a download would retry for half a minute.
    """
    from huggingface_hub import get_hf_file_metadata, hf_hub_url
    from huggingface_hub.errors import HfHubHTTPError

    try:
        metadata = get_hf_file_metadata(hf_hub_url(REPOSITORY, WEIGHTS_FILE), timeout=5)
    except HfHubHTTPError:  # the server is reachable, and the download retries transient errors
        return PINNED_REVISION
    return "main" if metadata.etag == WEIGHTS_SHA256 else PINNED_REVISION


def _make_download_error(reason: str) -> UserError:
    return UserError(
        f"Cannot download the encoder ({reason}).\n"
        f"Save {_WEIGHTS_URL} in a directory, and set REPTILE_ENCODER to that directory."
    )


@cache
def _load_published_tensors() -> dict[str, Float32Array]:
    from safetensors.numpy import load_file

    return load_file(fetch_weights_file())


def _select_tensors(prefix: str) -> dict[str, Float32Array]:
    return {
        name.removeprefix(prefix): tensor
        for name, tensor in _load_published_tensors().items()
        if name.startswith(prefix)
    }


def _fold_layer_norm(
    tensors: dict[str, Float32Array], norm_name: str, layer_names: list[str]
) -> list[Float32Array]:
    """Concatenate the layers after a norm, and apply (x ⊙ g + c) W + b = x (g ⊙ W) + (c W + b)."""
    kernel = np.concatenate([tensors[f"{name}.weight"] for name in layer_names]).T
    bias = np.concatenate([tensors[f"{name}.bias"] for name in layer_names])
    projected_shift = (tensors[f"{norm_name}.bias"][:, None] * kernel).sum(0)
    return [tensors[f"{norm_name}.weight"][:, None] * kernel, projected_shift + bias]


def _fold_layer_scale(
    tensors: dict[str, Float32Array], layer_name: str, scale_name: str
) -> list[Float32Array]:
    scale = tensors[f"{scale_name}.lambda1"]
    kernel = tensors[f"{layer_name}.weight"].T * scale
    bias = tensors[f"{layer_name}.bias"] * scale
    return [_center_features(kernel), _center_features(bias)]


def _center_features(array: Float32Array) -> Float32Array:
    return np.asarray(array - array.mean(-1, keepdims=True), np.float32)


def _make_bicubic_matrix(input_size: int, output_size: int) -> Float32Array:
    """Return the publisher's (output_size, input_size) resampling: Keys's cubic, a = −0.75."""
    centers = (np.arange(output_size) + 0.5) * input_size / output_size - 0.5
    taps = np.floor(centers)[:, None] + np.arange(-1, 3)  # (output_size, 4)
    distance = abs(taps - centers[:, None])
    inner_weights = 1.25 * distance**3 - 2.25 * distance**2 + 1
    outer_weights = -0.75 * (distance**3 - 5 * distance**2 + 8 * distance - 4)
    matrix = np.zeros((output_size, input_size), np.float32)
    indices = (np.arange(output_size)[:, None], taps.clip(0, input_size - 1).astype(int))
    np.add.at(matrix, indices, np.where(distance <= 1, inner_weights, outer_weights))
    return matrix
