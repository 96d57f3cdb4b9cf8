"""Exporting a classifier atomically, with the preprocessing package that its inputs need."""

import filecmp
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from reptile.data import imaging
from reptile.data.preprocessors import ImagePreprocessor, create_preprocessor
from reptile.errors import UserError
from reptile.inference.classifier_state import ClassifierState
from reptile.modeling.predictor import InferenceMode
from reptile.system.files import PathLike, translate_write_errors
from reptile.system.overwrite_guard import check_output_path, reserve_output_path

_OUTPUT_KINDS = {".keras": "Keras model", ".tflite": "LiteRT model"}
# Any other suffix names a SavedModel directory, unless it suggests one of these formats.
_UNSUPPORTED_SUFFIX = re.compile(
    r"\.(bin|ckpt|engine|gguf|gz|h5|hdf5|joblib|js|json|lite|litert|mlmodel|mlpackage|npz|onnx|ort"
    r"|pb|pbtxt|pickle|pkl|pt|pte|pth|safetensors|tar|tfjs|torchscript|xml|zip)"
)
_PACKAGE_INIT_TEMPLATE = '''\
"""Converts images to the exported classifier's inputs. Requires only NumPy and Pillow."""

import numpy as np

from .decoding import decode_image
from .image_type import is_invalid_query
from .transforms import convert_to_pixels

KIND = {kind!r}
SHAPE = {shape!r}
CROP = {crop!r}
DECODE_SIZE = {decode_size!r}
REJECT_PHOTOS = {reject_photos!r}


def preprocess(images):
    """Convert images to one batch.

    Args:
        images: Paths, PIL images or arrays.

    Returns:
        A float32 array of shape (len(images), *SHAPE). An image that is blank or of the wrong
        kind becomes all zeros, which the classifier rejects.
    """
    batch = []
    for image_input in images:
        image = decode_image(image_input, KIND, DECODE_SIZE)
        if is_invalid_query(image, KIND, reject_photos=REJECT_PHOTOS):
            batch.append(np.zeros(SHAPE))
        else:
            batch.append(convert_to_pixels(image, KIND, SHAPE, crop=CROP))
    return np.stack(batch).astype(np.float32)
'''


def get_export_kind(path: Path) -> str:
    """Determine the export format from a path's suffix.

    Args:
        path: The output path.

    Returns:
        The overwrite guard's name for the format.

    Raises:
        UserError: If the suffix suggests a format that is not supported.
    """
    suffix = path.suffix.lower()
    has_wrong_case = suffix in _OUTPUT_KINDS and suffix != path.suffix
    if has_wrong_case or _UNSUPPORTED_SUFFIX.fullmatch(suffix):
        raise UserError(
            f"Cannot export to {path.suffix}. Use .keras, .tflite, or no suffix for a SavedModel "
            "directory; `reptile fit` writes a classifier file for reptile itself."
        )
    return _OUTPUT_KINDS.get(suffix, "SavedModel")


def check_export_path(path: Path, *, force: bool, inputs: Iterable[PathLike] = ()) -> None:
    """Check that an export may be written, before any work is done.

    Args:
        path: The output path.
        force: Whether an earlier export of the same format may be replaced.
        inputs: Paths that must not be replaced.

    Raises:
        UserError: If the format is unsupported, or `path` may not be replaced.
    """
    check_output_path(path, get_export_kind(path), overwrite=force, inputs=inputs)


def export_classifier(state: ClassifierState, path: Path, *, force: bool) -> list[Path]:
    """Write a classifier that runs without this package.

    Args:
        state: The fitted classifier.
        path: NAME.keras, NAME.tflite, or NAME for a SavedModel directory.
        force: Whether an earlier export may be replaced.

    Returns:
        The absolute path of the model and, for images, of the package NAME_inputs.

    Raises:
        UserError: If the network or the format is unsupported, an output may not be replaced,
            or another process is writing it.
    """
    if state.model.inference_mode is InferenceMode.SUPPORT_STATISTICS:
        raise UserError(
            "Cannot export network.backbone='paper': its batch normalization needs the support "
            "set beside every query. Use a model from another recipe, such as quick."
        )
    path = path.absolute()
    preprocessor = create_preprocessor(state.model.preprocessing)
    output_paths = [path]
    staged_paths = [path]
    with ExitStack() as stack:
        stack.enter_context(reserve_output_path(path, get_export_kind(path), overwrite=force))
        staging_directory = stack.enter_context(_create_staging_directory(path))
        if isinstance(preprocessor, ImagePreprocessor):
            package_path = _get_package_path(path)
            staged_package = staging_directory / package_path.name
            _write_package(staged_package, preprocessor, reject_photos=state.rejects_photos)
            output_paths.append(package_path)
            # Exports of one name in several formats share their package.
            if not _contains_same_files(package_path, staged_package):
                stack.enter_context(
                    reserve_output_path(package_path, "preprocessing package", overwrite=force)
                )
                staged_paths.append(package_path)
        _write_model(state, staging_directory / path.name)
        for output_path in staged_paths:
            _move_from_staging(staging_directory, output_path)
    return output_paths


@contextmanager
def _create_staging_directory(output_path: Path) -> Iterator[Path]:
    """Create a temporary directory on the output's file system, so that a rename is atomic."""
    with translate_write_errors(output_path):
        output_path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".reptile-", dir=output_path.parent) as directory:
            yield Path(directory)


def _get_package_path(model_path: Path) -> Path:
    identifier = re.sub(r"\W|^(?=\d)", "_", model_path.stem)
    return model_path.with_name(f"{identifier}_inputs")


def _write_package(path: Path, preprocessor: ImagePreprocessor, *, reject_photos: bool) -> None:
    shutil.copytree(Path(imaging.__file__).parent, path, ignore=shutil.ignore_patterns("__*"))
    source = _PACKAGE_INIT_TEMPLATE.format(
        kind=preprocessor.input_spec.kind,
        shape=preprocessor.pixel_shape,
        crop=preprocessor.input_spec.crop,
        decode_size=preprocessor.decode_size,
        reject_photos=reject_photos,
    )
    (path / "__init__.py").write_text(source, encoding="utf-8")


def _contains_same_files(directory: Path, expected_directory: Path) -> bool:
    names = [path.name for path in expected_directory.iterdir()]
    matching_names, _, _ = filecmp.cmpfiles(expected_directory, directory, names, shallow=False)
    return matching_names == names


def _write_model(state: ClassifierState, path: Path) -> None:
    from reptile.backend.export import write_classifier

    class_names = state.classes.astype(str).tolist()
    write_classifier(state.adapted_model, state.readout, state.detector, class_names, path)


def _move_from_staging(staging_directory: Path, output_path: Path) -> None:
    # A rename cannot replace a directory, so the old output is moved away first.
    if output_path.exists():
        output_path.rename(staging_directory / f"replaced-{output_path.name}")
    (staging_directory / output_path.name).rename(output_path)
