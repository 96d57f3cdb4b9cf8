"""Arrays of images or feature vectors, in memory or in an .npz file."""

import io
import zipfile
import zlib
from collections.abc import Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from reptile.data.imaging.decoding import read_file_object
from reptile.data.labels import validate_labels
from reptile.data.parallel_reader import LazyInput
from reptile.data.sources.archives import open_archive
from reptile.data.sources.base import Example, Source, parse_split_name
from reptile.errors import UserError, format_list
from reptile.system.arrays import AnyArray

_ROLE_WORDS = {
    "inputs": ("images", "features", "inputs", "data", "x"),
    "labels": ("labels", "label", "targets", "target", "y"),
}


class _ArrayPair(NamedTuple):
    inputs_key: str
    labels_key: str
    split: str


def load_arrays(pair: Sequence[Any]) -> Source:
    """List examples that are in memory.

    Args:
        pair: (inputs, labels), as `to_lazy_inputs` and `validate_labels` accept them.

    Returns:
        A source without splits.

    Raises:
        UserError: If `pair` is not a valid pair.
    """
    if len(pair) != 2 or isinstance(pair[1], str | Path):
        raise UserError("Pass in-memory data as a pair: (inputs, labels).")
    inputs, labels = pair
    lazy_inputs = to_lazy_inputs(inputs)
    example_shape = np.shape(lazy_inputs[0].content)  # type: ignore[arg-type]
    class_names = _format_labels(labels, len(lazy_inputs))
    examples = [
        Example(lazy_input, class_name)
        for lazy_input, class_name in zip(lazy_inputs, class_names, strict=True)
    ]
    feature_count = example_shape[0] if len(example_shape) == 1 else None
    return Source("arrays", examples, feature_count=feature_count)


def to_lazy_inputs(inputs: Any) -> list[LazyInput]:
    """Wrap each example of a collection in a named `LazyInput`.

    Args:
        inputs: An array or data frame of shape (examples, ...), or an iterable of paths, PIL
            images, encoded images, binary file objects, arrays or lazy inputs.

    Returns:
        One lazy input for each example, named by its path or else its index.

    Raises:
        UserError: If `inputs` is empty, or is a single example.
    """
    if _is_single_example(inputs):
        raise UserError("Pass a list or array of examples, even for one: [example].")
    examples = np.asarray(inputs) if hasattr(inputs, "__array__") else inputs
    lazy_inputs = [_to_lazy_input(example, index) for index, example in enumerate(examples)]
    if not lazy_inputs:
        raise UserError("There are no examples.")
    return lazy_inputs


def load_npz(path: Path, temporary_directory: Path) -> Source:
    """List the examples of an .npz file.

    Args:
        path: A file with `images` or `features` and `labels`, or pairs such as `x_train` and
            `y_train`.
        temporary_directory: Receives the extracted arrays, so that they can be memory-mapped.

    Returns:
        A source that is readable while `temporary_directory` exists.

    Raises:
        UserError: If the file is corrupt, or its arrays have other names or need pickle.
    """
    examples: list[Example] = []
    feature_counts = set()
    with open_archive(path) as archive:
        members = {name.removesuffix(".npy").lower(): name for name in archive.namelist()}
        pairs = _find_array_pairs(path, list(members))
        for inputs_key, labels_key, split in pairs:
            try:
                inputs_path = archive.extract(members[inputs_key], temporary_directory)
                shape = _map_array(inputs_path).shape
                labels = np.load(archive.extract(members[labels_key], temporary_directory))
            except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
                raise UserError(
                    f"Cannot read {path}: {error}. It must contain plain arrays of numbers or text."
                ) from error
            if len(shape) < 2:
                raise UserError(
                    f"{inputs_key} in {path} has shape {shape}; expected (examples, features) "
                    "or (examples, height, width[, channels])."
                )
            feature_counts.add(shape[1] if len(shape) == 2 else None)
            for index, label in enumerate(_format_labels(labels, shape[0])):
                read_row = partial(_read_row, inputs_path, index)
                lazy_input = LazyInput(f"{path}/{inputs_key}[{index}]", read_row)
                examples.append(Example(lazy_input, label, split=split))
    used_keys = {key for pair in pairs for key in (pair.inputs_key, pair.labels_key)}
    unused_keys = sorted(members.keys() - used_keys)
    messages = (f"Skipped arrays: {format_list(unused_keys)}.",) if unused_keys else ()
    return Source(path.name, examples, f"{path}/", feature_counts.pop(), messages=messages)


def unmap_arrays() -> None:
    """Release the cached memory map of an extracted .npz array."""
    _map_array.cache_clear()


def _is_single_example(inputs: Any) -> bool:
    shape: Sequence[int] = getattr(inputs, "shape", ())
    is_image_array = len(shape) == 3 and shape[2] in (1, 3, 4)
    is_file = isinstance(inputs, str | Path | bytes | io.IOBase)
    return is_image_array or is_file or not hasattr(inputs, "__iter__")


def _to_lazy_input(example: Any, index: int) -> LazyInput:
    if isinstance(example, LazyInput):
        return example
    name = str(example) if isinstance(example, str | Path) else f"example {index}"
    if isinstance(example, io.IOBase):
        # An open file cannot be pickled for the process pool.
        example = LazyInput(name, example).load(read_file_object)  # type: ignore[arg-type]
    return LazyInput(name, example)


def _find_array_pairs(path: Path, keys: list[str]) -> list[_ArrayPair]:
    """Pair the keys that consist of a role word and an optional split name."""
    keys_by_split: dict[str, dict[str, str]] = {}
    for key in keys:
        words = key.split("_")
        for role, role_words in _ROLE_WORDS.items():
            other_words = [word for word in words if word not in role_words]
            has_one_role_word = len(other_words) == len(words) - 1
            if has_one_role_word and len(words) <= 2 and all(map(parse_split_name, other_words)):
                keys_by_role = keys_by_split.setdefault(parse_split_name("".join(other_words)), {})
                if keys_by_role.setdefault(role, key) != key:
                    raise UserError(f"{path} has both {keys_by_role[role]} and {key}. Remove one.")
    if not keys_by_split or any(len(pair) != 2 for pair in keys_by_split.values()):
        raise UserError(
            f"{path} contains {', '.join(keys) or 'no arrays'}. "
            "Name its arrays images (or features) and labels, or x_train, y_train and so on."
        )
    return [
        _ArrayPair(keys_by_role["inputs"], keys_by_role["labels"], split)
        for split, keys_by_role in keys_by_split.items()
    ]


def _format_labels(labels: Any, example_count: int) -> list[str]:
    """Return labels as class names, in which the float 1.0 is the class "1"."""
    array = validate_labels(labels, example_count)
    names: list[str] = array.astype(str).tolist()
    return [name.removesuffix(".0") for name in names] if array.dtype.kind == "f" else names


@lru_cache(maxsize=1)
def _map_array(path: str) -> AnyArray:
    return np.asarray(np.load(path, mmap_mode="r"))


def _read_row(path: str, index: int) -> AnyArray:
    # A view would keep the file mapped for as long as the caller keeps the row.
    return np.array(_map_array(path)[index])
