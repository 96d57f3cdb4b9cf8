"""Verifying and describing files, and drawing a store's contact sheet."""

from pathlib import Path
from typing import Any

import numpy as np

from reptile.data.preprocessors import create_preprocessor
from reptile.data.store import Store
from reptile.errors import UserError
from reptile.inference.classifier_state import ClassifierState
from reptile.modeling.builtin_models import (
    ENCODER_MODEL_NAMES,
    is_builtin_model,
    resolve_model_path,
)
from reptile.modeling.model import Model
from reptile.reporting.rendering import encode_png
from reptile.system.arrays import AnyArray
from reptile.system.files import PathLike, write_file
from reptile.system.hdf5 import open_hdf5
from reptile.system.overwrite_guard import reserve_output_path

_SHEET_CLASSES = 24
_SHEET_EXAMPLES_PER_CLASS = 20
_SHEET_GAP = 2  # pixels between examples
_SHEET_BACKGROUND = 128
_SHEET_CELL_SIZE = 64  # pixels; smaller examples are magnified toward it


def describe_file(path: PathLike) -> dict[str, Any]:
    """Verify a file's checksum and describe its contents.

    Args:
        path: A store, model, checkpoint, classifier or run directory, or a built-in model's name.

    Returns:
        The JSON document of `reptile inspect`.

    Raises:
        UserError: If the file is missing, corrupt or of another kind.
    """
    if is_builtin_model(path, *ENCODER_MODEL_NAMES):
        return {"kind": "model", **Model.load(path).describe()}
    file_path = resolve_model_path(path)
    with open_hdf5(file_path, "store", "model", "checkpoint", "classifier", verify=False) as file:
        envelope = {"kind": file.kind, "path": str(file_path), "format_version": file.version}
    match envelope["kind"]:
        case "store":
            return envelope | Store.open(file_path).describe()
        case "classifier":
            state = ClassifierState.load(file_path)
            return envelope | state.describe() | state.model.describe()
        case _:
            return envelope | Model.load(file_path).describe()


def write_contact_sheet(store_path: PathLike, output_path: Path, *, force: bool) -> None:
    """Write a PNG with one row of stored examples for each of up to 24 evenly spaced classes.

    Args:
        store_path: A store of images.
        output_path: The file to write.
        force: Whether to replace an existing PNG image.

    Raises:
        UserError: If the store holds no images, or `output_path` may not be written.
    """
    with reserve_output_path(output_path, "PNG image", overwrite=force, inputs=[store_path]):
        store = Store.open(store_path, verify=False)
        if not create_preprocessor(store.preprocessing).is_image:
            raise UserError(f"{store_path} holds feature rows, not images. Omit --sheet.")
        zoom = max(1, _SHEET_CELL_SIZE // store.preprocessing.shape[0])
        write_file(output_path, encode_png(_tile_examples(store), zoom))


def _tile_examples(store: Store) -> AnyArray:
    """Return the contact sheet's pixels, shape (height, width, channels)."""
    image_size, _, channel_count = store.preprocessing.shape
    positions = np.linspace(0, len(store.names) - 1, _SHEET_CLASSES)
    class_examples = [
        store.inputs[store.offsets[index] : store.offsets[index + 1]][:_SHEET_EXAMPLES_PER_CLASS]
        for index in np.unique(positions.round().astype(int))
    ]
    row_count = len(class_examples)
    column_count = max(map(len, class_examples))
    cell_size = image_size + _SHEET_GAP
    grid_shape = (row_count, cell_size, column_count, cell_size, channel_count)
    grid = np.full(grid_shape, _SHEET_BACKGROUND, np.uint8)
    for row, examples in zip(grid, class_examples, strict=True):
        row[:image_size, : len(examples), :image_size] = examples.swapaxes(0, 1)
    return grid.reshape(row_count * cell_size, column_count * cell_size, channel_count)
