"""The demo's server-side state: uploaded images, and the classifier fitted on them."""

import hashlib
import re
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, Field

from pipeline.demo.archive import ArchiveEntry, create_example_archive
from reptile import Classifier, Model, UserError
from reptile.data.imaging.decoding import decode_image
from reptile.data.parallel_reader import LazyInput
from reptile.data.preprocessors import create_preprocessor
from reptile.modeling.builtin_models import DEFAULT_MODEL_NAMES
from reptile.reporting.rendering import encode_png
from reptile.system.files import write_file

MAX_EXAMPLES = 5000

_TOP_COUNT = 5
_THUMBNAIL_SIZE = 256  # pixels


class UploadedExample(BaseModel):
    """A support example: its label, its original file name and the SHA-256 of its content."""

    label: Annotated[str, Field(min_length=1)]
    name: str
    digest: str


class PredictionRequest(BaseModel):
    """The page's support set, and the digest of its query image if it has one."""

    examples: Annotated[list[UploadedExample], Field(min_length=1, max_length=MAX_EXAMPLES)]
    query: str = ""


class DemoSession:
    """Stores uploads byte for byte, so that its predictions equal those of `predict`.

    Methods that take digests raise `FileNotFoundError` for one that was not uploaded, and
    `UserError` for a malformed one. All methods are thread-safe.
    """

    def __init__(self, classifier: Classifier, upload_directory: Path) -> None:
        """Start a session with no uploads.

        Args:
            classifier: Refitted whenever the support set changes.
            upload_directory: Where images and thumbnails are stored.

        Raises:
            UserError: If the classifier's model does not take images.
        """
        if classifier.model:
            input_spec = Model.load(classifier.model).preprocessing
            if not create_preprocessor(input_spec).is_image:
                raise UserError(
                    f"--model {classifier.model} takes feature vectors; the demo requires images."
                )
        self._classifier = classifier
        self._upload_directory = upload_directory
        self._classifier_lock = threading.Lock()
        self._fitted_examples: list[UploadedExample] = []

    def save_image(self, content: bytes) -> str:
        """Store an image file and its thumbnail.

        Returns:
            The SHA-256 of `content`. Only a client that has the image can know it.

        Raises:
            UserError: If `content` cannot be decoded.
        """
        try:
            image = decode_image(content, "ink", _THUMBNAIL_SIZE)
        except ValueError as error:
            reason = str(error)
            raise UserError(f"{reason[:1].upper()}{reason[1:]}.") from None
        image.thumbnail((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE))
        digest = hashlib.sha256(content).hexdigest()
        write_file(self._get_image_path(digest), content)
        write_file(self._get_thumbnail_path(digest), encode_png(np.atleast_3d(np.asarray(image))))
        return digest

    def read_thumbnail(self, digest: str) -> bytes:
        """Return the PNG thumbnail of the image with this digest."""
        return self._get_thumbnail_path(digest).read_bytes()

    def predict_query(self, request: PredictionRequest) -> dict[str, Any]:
        """Classify the request's query, and return the JSON response that the page displays."""
        query = self._get_image_path(request.query).read_bytes()
        with self._classifier_lock:
            self._fit_classifier(request.examples)
            state = self._classifier.state
            [prediction] = self._classifier.judge([query], top=_TOP_COUNT)
        model_name = self._classifier.model or DEFAULT_MODEL_NAMES[state.model.preprocessing.kind]
        return {
            "label": prediction.label,
            "probability": prediction.probability,
            "match": prediction.match,
            "top": prediction.top,
            "model": str(model_name),
            "adapted": state.is_adapted,
        }

    def serialize_classifier(self, examples: Sequence[UploadedExample]) -> bytes:
        """Return the classifier file that `fit` would write for `examples`."""
        with self._classifier_lock:
            self._fit_classifier(examples)
            return self._classifier.state.serialize()

    def archive_examples(self, examples: Sequence[UploadedExample]) -> bytes:
        """Return a zip of `examples`, which `--support` reads with the same labels."""
        return create_example_archive(
            [
                ArchiveEntry(example.label, example.name, self._get_image_path(example.digest))
                for example in examples
            ]
        )

    def _fit_classifier(self, examples: Sequence[UploadedExample]) -> None:
        # The order in which `predict` reads a directory.
        examples = sorted(examples, key=lambda example: (example.label, example.name))
        if examples == self._fitted_examples:
            return
        self._fitted_examples = []  # in case `fit` raises
        inputs = [
            LazyInput(
                f"{example.label}/{example.name}",
                self._get_image_path(example.digest).resolve(strict=True),
            )
            for example in examples
        ]
        self._classifier.fit(inputs, [example.label for example in examples])
        self._fitted_examples = examples

    def _get_image_path(self, digest: str) -> Path:
        if not re.fullmatch(r"[0-9a-f]{64}", digest):
            raise UserError("An image digest must be 64 hexadecimal digits.")
        return self._upload_directory / digest

    def _get_thumbnail_path(self, digest: str) -> Path:
        return self._get_image_path(digest).with_suffix(".png")
