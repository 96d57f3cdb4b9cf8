"""A user's labeled examples, before and after they are preprocessed for a model."""

import hashlib
import logging
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from reptile.data.deduplication import find_label_conflicts
from reptile.data.input_spec import InputSpec
from reptile.data.labels import validate_labels
from reptile.data.parallel_reader import LazyInput, read_inputs
from reptile.data.preprocessors import Preprocessor, SerializedExample, create_preprocessor
from reptile.data.sources.arrays import to_lazy_inputs
from reptile.data.sources.base import Source
from reptile.data.sources.class_scope import resolve_class_scope
from reptile.errors import UserError, format_list
from reptile.inference.classifier_state import ClassifierState
from reptile.system.arrays import AnyArray, BoolArray, IndexArray, StringArray
from reptile.system.files import get_cache_directory
from reptile.system.progress import report_progress

logger = logging.getLogger(__name__)

# Photo queries are rejected only if the support set stays under both fractions of photos.
_MAX_CLASS_PHOTO_FRACTION = 0.5
_MAX_TOTAL_PHOTO_FRACTION = 0.1


@dataclass(frozen=True)
class LabeledInputs:
    """Examples that have not been read yet.

    Attributes:
        inputs: The examples.
        labels: Their class labels, shape (examples,).
    """

    inputs: list[LazyInput]
    labels: AnyArray

    @classmethod
    def from_arrays(cls, inputs: Any, labels: Any) -> Self:
        """Validate examples that were given in memory.

        Args:
            inputs: Paths, binary files, PIL images or arrays; or feature rows.
            labels: One label for each input.

        Returns:
            The labeled inputs.

        Raises:
            UserError: If there are no inputs, or a label is missing.
        """
        lazy_inputs = to_lazy_inputs(inputs)
        return cls(lazy_inputs, validate_labels(labels, len(lazy_inputs)))

    @classmethod
    def from_source(cls, source: Source) -> Self:
        """Pool the examples of all of a source's splits, and log its messages.

        Args:
            source: An open source.

        Returns:
            The labeled inputs, which are readable while `source` is.

        Raises:
            UserError: If it is ambiguous whether the splits share their classes.
        """
        for message in source.messages:
            logger.info("%s", message)
        examples = resolve_class_scope(source.examples, None)
        return cls(
            [example.input for example in examples],
            np.array([example.label for example in examples]),
        )

    def validate_class_count(self) -> None:
        """Raise `UserError` unless there are at least two classes."""
        classes = np.unique(self.labels)
        if len(classes) < 2:
            raise UserError(f"At least 2 classes are required; got only {classes.item()!r}.")


@dataclass(frozen=True)
class SupportSet:
    """Examples that are preprocessed for one model.

    Attributes:
        preprocessor: The preprocessor that loaded them.
        names: Paths or other names for messages, shape (examples,).
        inputs: Memory-mapped network inputs, shape (examples, ...).
        labels: Indices into `classes`, shape (examples,).
        classes: Sorted class labels, shape (classes,).
        is_blank: Shape (examples,).
        serialized_examples: Each example as a classifier file stores it.
        has_only_drawings: Whether every class consists of drawings.
    """

    preprocessor: Preprocessor
    names: StringArray
    inputs: AnyArray
    labels: IndexArray
    classes: AnyArray
    is_blank: BoolArray
    serialized_examples: list[bytes]
    has_only_drawings: bool

    @classmethod
    def load(cls, labeled_inputs: LabeledInputs, input_spec: InputSpec) -> Self:
        """Read and preprocess examples.

        Args:
            labeled_inputs: The examples.
            input_spec: The model's input specification.

        Returns:
            All of the examples, including blank and conflicting ones.

        Raises:
            UserError: If an example cannot be read.
        """
        preprocessor = create_preprocessor(input_spec)
        preprocessor.prepare()
        lazy_inputs = labeled_inputs.inputs
        serialized_examples: list[bytes] = []
        is_blank = []
        is_photo = []

        def read_network_inputs() -> Iterator[AnyArray]:
            with report_progress("Reading examples", len(lazy_inputs)) as update_progress:
                for example in read_inputs(lazy_inputs, preprocessor.load_example):
                    yield example.network_input
                    serialized_examples.append(example.serialized)
                    is_blank.append(example.is_blank)
                    is_photo.append(example.is_photo)
                    update_progress(len(serialized_examples))

        inputs = _spool_inputs(read_network_inputs(), preprocessor)
        classes, labels = np.unique(labeled_inputs.labels, return_inverse=True)
        has_photos = _has_photo_class(np.array(is_photo), labels)
        return cls(
            preprocessor=preprocessor,
            names=np.array([lazy_input.name for lazy_input in lazy_inputs]),
            inputs=inputs,
            labels=labels,
            classes=classes,
            is_blank=np.array(is_blank),
            serialized_examples=serialized_examples,
            has_only_drawings=preprocessor.is_drawing and not has_photos,
        )

    def __len__(self) -> int:
        return len(self.labels)

    def get_pixels(self, index: int) -> AnyArray:
        """Return an image as the network sees it.

        Args:
            index: Example index.

        Returns:
            Shape (height, width, channels).
        """
        return self.preprocessor.deserialize_example(self.serialized_examples[index])

    def find_conflicts(self) -> list[list[int]]:
        """Return the indices of each group of identical images that has several labels."""
        if not self.preprocessor.is_image:  # equal feature rows may validly differ in label
            return []
        digests = [hashlib.sha256(content).digest() for content in self.serialized_examples]
        return find_label_conflicts(self.labels.tolist(), digests)

    def drop_examples(self, indices: Sequence[int]) -> Self:
        """Remove examples, and any class that becomes empty.

        Args:
            indices: The examples to remove.

        Returns:
            The remaining examples, renumbered.

        Raises:
            UserError: If fewer than two classes remain.
        """
        if not indices:
            return self
        retained_indices = np.setdiff1d(np.arange(len(self)), indices)
        retained_labels = self.classes[self.labels[retained_indices]]
        classes, labels = np.unique(retained_labels, return_inverse=True)
        if len(classes) < 2:
            names = format_list(self.names[list(indices)].tolist())
            raise UserError(
                "Fewer than 2 classes remain without the blank, relabeled or conflicting "
                f"examples: {names}."
            )
        if empty_classes := np.setdiff1d(self.classes, classes).tolist():
            logger.warning(
                "Skipped classes with no usable example: %s.", format_list(empty_classes)
            )
        retained_inputs = (self.inputs[index] for index in retained_indices)
        return replace(
            self,
            names=self.names[retained_indices],
            inputs=_spool_inputs(retained_inputs, self.preprocessor),
            labels=labels,
            classes=classes,
            is_blank=self.is_blank[retained_indices],
            serialized_examples=[self.serialized_examples[index] for index in retained_indices],
        )

    def select_usable_indices(self) -> IndexArray:
        """Select the examples to fit on, which excludes those with conflicting labels.

        Returns:
            Sorted example indices that cover every class.

        Raises:
            UserError: If an example is blank, or a class has only conflicting examples.
        """
        if self.is_blank.any():
            names = format_list(self.names[self.is_blank].tolist())
            raise UserError(f"An example is blank: {names}. Remove it.")
        conflicts = self.find_conflicts()
        conflicting_indices = [index for group in conflicts for index in group]
        usable_indices = np.setdiff1d(np.arange(len(self)), conflicting_indices)
        names = format_list([" = ".join(self.names[group[:3]]) for group in conflicts], 2)
        if len(np.unique(self.labels[usable_indices])) < len(self.classes):
            raise UserError(
                f"Identical examples have conflicting labels: {names}. Keep one of each."
            )
        if conflicts:
            logger.warning("Skipped identical examples with conflicting labels: %s.", names)
        return usable_indices


def load_extended_support_set(state: ClassifierState, new_inputs: LabeledInputs) -> SupportSet:
    """Load a classifier's stored examples together with new ones.

    Args:
        state: The fitted classifier.
        new_inputs: The examples to add. Each replaces any stored example that is identical.

    Returns:
        The stored examples, then the new ones.

    Raises:
        UserError: If a new example cannot be read.
    """
    old_labels = state.classes[state.labels]
    old_inputs = [
        # Only load_example accepts a SerializedExample, so LazyInput's type omits it.
        LazyInput(f"an earlier example of {label}", SerializedExample(content))  # type: ignore[arg-type]
        for label, content in zip(old_labels, state.serialized_examples, strict=True)
    ]
    all_inputs = LabeledInputs(
        old_inputs + new_inputs.inputs, np.concatenate([old_labels, new_inputs.labels])
    )
    support_set = SupportSet.load(all_inputs, state.model.preprocessing)
    new_contents = set(support_set.serialized_examples[len(old_inputs) :])
    replaced_indices = [
        index for index, content in enumerate(state.serialized_examples) if content in new_contents
    ]
    # A stored example no longer shows whether its original was a photo.
    has_only_drawings = support_set.has_only_drawings and state.rejects_photos
    return replace(support_set.drop_examples(replaced_indices), has_only_drawings=has_only_drawings)


def _has_photo_class(is_photo: BoolArray, labels: IndexArray) -> bool:
    class_fractions = np.bincount(labels, weights=is_photo) / np.bincount(labels)
    return bool(
        class_fractions.max() >= _MAX_CLASS_PHOTO_FRACTION
        or is_photo.mean() >= _MAX_TOTAL_PHOTO_FRACTION
    )


def _spool_inputs(network_inputs: Iterable[AnyArray], preprocessor: Preprocessor) -> AnyArray:
    """Write inputs to an unnamed file and map it, so that memory does not grow with them."""
    input_spec = preprocessor.input_spec
    directory = None
    if preprocessor.is_pretrained:
        # Encoder tokens are large, and the system's temporary directory may be small or in
        # memory. It is still the only choice if the cache is read-only.
        with suppress(UserError):
            directory = get_cache_directory("examples")
    with tempfile.TemporaryFile(dir=directory) as file:
        for network_input in network_inputs:
            file.write(network_input.tobytes())
        file.flush()
        return np.asarray(np.memmap(file, input_spec.dtype, "r")).reshape(-1, *input_spec.shape)
