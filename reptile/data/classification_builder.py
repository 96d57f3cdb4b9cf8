"""Building the store of a classification dataset, in parallel and without holding it in memory."""

import logging
import math
import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from reptile.config import DataConfig
from reptile.data.deduplication import deduplicate_examples
from reptile.data.encoder.weights import TOKEN_SPEC
from reptile.data.fingerprints import Fingerprints
from reptile.data.input_spec import InputSpec
from reptile.data.parallel_reader import read_inputs
from reptile.data.preprocessors import EncoderPreprocessor, Preprocessor, create_preprocessor
from reptile.data.preprocessors.detection import infer_input_spec
from reptile.data.sources.base import DataSource, Example, ManifestColumns, Source
from reptile.data.sources.class_scope import resolve_class_scope
from reptile.data.sources.registry import create_source_directory, open_source
from reptile.data.splits import assign_splits
from reptile.data.store import StoreContents, encode_paths, validate_name_lengths
from reptile.errors import UserError
from reptile.system.arrays import AnyArray
from reptile.system.files import translate_write_errors
from reptile.system.progress import report_phase, report_progress

logger = logging.getLogger(__name__)


class _SpoolFiles(NamedTuple):
    """Temporary files of preprocessed examples, in source order."""

    inputs: BinaryIO
    tokens: BinaryIO


class _ExampleHashes(NamedTuple):
    digests: list[bytes]
    fingerprints: Fingerprints
    token_fingerprints: Fingerprints


@dataclass(frozen=True)
class _SpooledArray:
    """A `SliceableArray` of the rows of a spool file, in the order of `row_indices`."""

    file: BinaryIO
    row_indices: Sequence[int]
    input_spec: InputSpec

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.row_indices), *self.input_spec.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.input_spec.dtype)

    def __getitem__(self, rows: slice, /) -> AnyArray:
        row_bytes = _count_input_bytes(self.input_spec)
        block = bytearray()
        for row_index in self.row_indices[rows]:
            self.file.seek(row_index * row_bytes)
            block += self.file.read(row_bytes)
        return np.frombuffer(block, self.dtype).reshape(-1, *self.input_spec.shape)


def write_classification_store(
    data_source: DataSource, path: Path, data_config: DataConfig
) -> list[str]:
    """Preprocess the examples into spool files, then copy them to a store in class order.

    Args:
        data_source: Labeled images or feature vectors.
        path: The store to write.
        data_config: The preprocessing and split settings.

    Returns:
        The messages to show the user.

    Raises:
        UserError: If the source or `data_config` is invalid, or `path` cannot be written.
    """
    with translate_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        # Beside the store, because the system's temporary directory may be small or in memory.
        with (
            create_source_directory(path.parent) as temporary_directory,
            (temporary_directory / "inputs").open("w+b") as input_file,
            (temporary_directory / "tokens").open("w+b") as token_file,
        ):
            columns = ManifestColumns(data_config.path_column, data_config.label_column)
            with report_phase("Listing the examples"):
                source = open_source(data_source, temporary_directory, columns)
            return _write_source(source, path, data_config, _SpoolFiles(input_file, token_file))


def _write_source(
    source: Source, path: Path, data_config: DataConfig, spool_files: _SpoolFiles
) -> list[str]:
    examples = resolve_class_scope(source.examples, data_config.classes)
    validate_name_lengths((example.label for example in examples), "class name")
    validate_name_lengths((example.group for example in examples), "group name")
    source_splits = {(example.label, example.split) for example in examples}
    assignment = assign_splits(source_splits, data_config.split)
    input_spec = _choose_input_spec(source, data_config)
    preprocessor = create_preprocessor(input_spec)
    has_tokens = _should_store_tokens(input_spec, data_config)
    if has_tokens:
        _check_disk_space(len(examples), path.parent)
        preprocessor = EncoderPreprocessor(TOKEN_SPEC, stored_pixel_spec=input_spec)
    hashes = _spool_examples(examples, preprocessor, spool_files)

    deduplicated = deduplicate_examples(examples, hashes.digests, assignment.splits)
    indices = deduplicated.retained_indices
    retained = [examples[index] for index in indices]
    class_sizes = Counter(example.label for example in retained)
    duplicate_counts = Counter(examples[index].label for index in deduplicated.duplicate_indices)
    groups = {example.label: example.group for example in retained}
    messages = [*source.messages, *assignment.messages, *deduplicated.messages]
    # Paths are stored without the root, so that the store does not depend on the source's location.
    relative_paths = [example.input.name.removeprefix(source.root) for example in retained]
    contents = StoreContents(
        input_spec=input_spec,
        source=source.name,
        is_synthetic=source.is_synthetic,
        requested_split=data_config.split,
        is_random_split=assignment.is_random_split,
        messages=[message.replace(source.root, "") for message in messages],
        names=list(class_sizes),
        groups=[groups[name] for name in class_sizes],
        splits=[assignment.splits[name] for name in class_sizes],
        class_sizes=list(class_sizes.values()),
        distinct_counts=[size - duplicate_counts[name] for name, size in class_sizes.items()],
        inputs=_SpooledArray(spool_files.inputs, indices, input_spec),
        fingerprints=hashes.fingerprints[indices],
        paths=encode_paths(relative_paths),
        tokens=_SpooledArray(spool_files.tokens, indices, TOKEN_SPEC) if has_tokens else None,
        token_fingerprints=hashes.token_fingerprints[indices] if has_tokens else None,
    )
    with report_phase("Writing the store"):
        contents.write(path)
    return messages


def _choose_input_spec(source: Source, data_config: DataConfig) -> InputSpec:
    if not source.feature_count:
        return infer_input_spec([example.input for example in source.examples], data_config)
    if data_config.kind:
        raise UserError(
            f"The examples are rows of {source.feature_count:,} features, not {data_config.kind} "
            "images. Reshape them to (examples, height, width), or remove --kind."
        )
    return InputSpec(kind="features", shape=(source.feature_count,))


def _should_store_tokens(input_spec: InputSpec, data_config: DataConfig) -> bool:
    """By default, store tokens for photographs unless the user chose a size or grayscale."""
    is_photo = input_spec.kind == "photo"
    if data_config.encoder is None:
        return is_photo and data_config.size is None and data_config.color is not False
    if data_config.encoder and not is_photo:
        raise UserError(
            f"--encoder needs photographs, but the inputs are {input_spec}. "
            "If they are photographs, add --kind photo."
        )
    return data_config.encoder


def _check_disk_space(photo_count: int, directory: Path) -> None:
    token_bytes = photo_count * _count_input_bytes(TOKEN_SPEC)
    peak_bytes = 2 * token_bytes  # the spool file and the store
    requirement = (
        f"Encoding {photo_count:,} photographs requires {token_bytes / 1e6:,.0f} MB of disk; "
        f"{peak_bytes / 1e6:,.0f} MB at peak"
    )
    free_bytes = shutil.disk_usage(directory).free
    if peak_bytes > free_bytes:
        raise UserError(
            f"{requirement}, but {directory} has {free_bytes / 1e6:,.0f} MB free. "
            "Free some space, or choose another disk with REPTILE_CACHE or -o."
        )
    logger.info("%s.", requirement)


def _spool_examples(
    examples: Sequence[Example], preprocessor: Preprocessor, spool_files: _SpoolFiles
) -> _ExampleHashes:
    preprocessor.prepare()
    lazy_inputs = [example.input for example in examples]
    digests = []
    fingerprints = []
    token_fingerprints = []
    with report_progress("Building", len(examples)) as update_progress:
        for example in read_inputs(lazy_inputs, preprocessor.load_for_store):
            spool_files.inputs.write(example.stored_input.tobytes())
            if example.tokens is not None:
                spool_files.tokens.write(example.tokens.tobytes())
            digests.append(example.digest)
            fingerprints.append(example.fingerprint)
            token_fingerprints.append(example.token_fingerprint)
            update_progress(len(digests))
    return _ExampleHashes(
        digests, np.array(fingerprints, np.uint64), np.array(token_fingerprints, np.uint64)
    )


def _count_input_bytes(input_spec: InputSpec) -> int:
    return math.prod(input_spec.shape) * np.dtype(input_spec.dtype).itemsize
