"""The class-indexed HDF5 store: each class is a range of rows in one contiguous array."""

import hashlib
import shutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic_core import to_json

from reptile.data.class_index import ClassIndex
from reptile.data.encoder.weights import TOKEN_SPEC
from reptile.data.fingerprints import Fingerprints
from reptile.data.input_spec import InputSpec
from reptile.data.migrations import open_migrated
from reptile.errors import UserError
from reptile.system.arrays import AnyArray, Float32Array, Float64Array, IndexArray
from reptile.system.files import AnyPath, PathLike, get_cache_directory, open_atomic, resolve_path
from reptile.system.hdf5 import Hdf5File, SliceableArray, open_hdf5, write_hdf5

SPLITS = ("train", "validation", "test")
# Strings are stored at a fixed width, so the longest one sets the size of all.
MAX_STRING_LENGTH = 512


@dataclass(frozen=True)
class Store:
    """A preprocessed dataset, memory-mapped from an HDF5 file. A table's tasks are its classes.

    Attributes:
        path: The local file.
        checksum: SHA-256 of the file's header and arrays.
        preprocessing: The kind and shape of `inputs`.
        source: The name of the source that it was built from.
        is_synthetic: Whether that source was generated.
        requested_split: The split counts or fractions that the user requested, if any.
        is_random_split: Whether neither the source nor the user defined the splits.
        messages: What the build logged.
        inputs: Network inputs in class order, shape (examples, *preprocessing.shape).
        offsets: Class i has rows `offsets[i]:offsets[i + 1]`, shape (classes + 1,).
        distinct_counts: The rows of each class that precede its duplicates, shape (classes,).
        names: Class names, shape (classes,).
        groups: The group of each class, or "", shape (classes,).
        splits: The split of each class, shape (classes,).
        pixels: The stored pixels. They are `inputs`, unless the inputs are tokens.
        tokens: Encoder outputs for photographs, shape (examples, tokens, width), or None.
        targets: A table's standardized targets, shape (examples,), or None.
        timestamps: A table's time column, ascending in each task, shape (examples,), or None.
    """

    path: Path
    checksum: str
    preprocessing: InputSpec
    source: str
    is_synthetic: bool
    requested_split: str | None
    is_random_split: bool
    messages: tuple[str, ...]
    inputs: AnyArray
    offsets: IndexArray
    distinct_counts: IndexArray
    names: NDArray[np.str_]
    groups: NDArray[np.str_]
    splits: NDArray[np.str_]
    pixels: AnyArray
    tokens: NDArray[np.float16] | None
    targets: Float32Array | None
    timestamps: Float64Array | None

    @classmethod
    def open(cls, path: PathLike, *, verify: bool = True) -> Self:
        """Open a store.

        Args:
            path: A local path, or an object-store URI, which is first copied into the cache.
            verify: Whether to verify the checksum, which reads the whole file.

        Returns:
            The store, with its example arrays memory-mapped.

        Raises:
            UserError: If the file is missing, corrupt or not a store.
        """
        resolved_path = resolve_path(path)
        local_path = (
            resolved_path if isinstance(resolved_path, Path) else _download_store(resolved_path)
        )
        with open_migrated(local_path, "store", verify=verify) as file:
            inputs = file.memory_map_array("inputs")
            return cls(
                path=local_path.absolute(),
                checksum=file.checksum,
                preprocessing=InputSpec.from_dict(file.header["preprocessing"]),
                source=file.header["source"],
                is_synthetic=file.header["synthetic"],
                requested_split=file.header["split"],
                is_random_split=file.header["dealt"],
                messages=tuple(file.header["notes"]),
                inputs=inputs,
                offsets=file.read_array("offsets"),
                distinct_counts=file.read_array("distinct"),
                names=_read_strings(file, "names"),
                groups=_read_strings(file, "groups"),
                splits=_read_strings(file, "splits"),
                pixels=inputs,
                tokens=_map_optional_array(file, "tokens"),
                targets=_map_optional_array(file, "targets"),
                timestamps=_map_optional_array(file, "times"),
            )

    def __str__(self) -> str:
        split_counts = self.count_classes_by_split()
        split_summary = ", ".join(f"{count:,} {split}" for split, count in split_counts.items())
        return (
            f"{self.source}: {len(self.inputs):,} {self.example_noun} ({self.preprocessing}) "
            f"in {len(self.names):,} {self.class_noun} ({split_summary})"
        )

    @property
    def example_noun(self) -> str:
        """What messages call the examples: "examples", or "rows" for a table."""
        return "rows" if self.preprocessing.table else "examples"

    @property
    def class_noun(self) -> str:
        """What messages call the classes: "classes", or "tasks" for a table."""
        return "tasks" if self.preprocessing.table else "classes"

    @cached_property
    def data_sha256(self) -> str:
        """SHA-256 of the training data. Unlike `checksum`, it ignores file names and messages.

        Tokens are represented by the fingerprints of their pixels, because the quantized
        encoder's output may differ between processors.
        """
        return self._hash_data(self.fingerprints if self.preprocessing.encoder else self.inputs)

    @cached_property
    def legacy_data_sha256(self) -> str:
        """The `data_sha256` in runs of earlier releases, which hashed the tokens themselves."""
        return self._hash_data(self.inputs) if self.preprocessing.encoder else self.data_sha256

    @cached_property
    def paths(self) -> NDArray[np.str_]:
        """The path or row number of each example in the source, shape (examples,)."""
        with open_migrated(self.path, "store", verify=False) as file:
            return _read_strings(file, "paths")

    @cached_property
    def fingerprints(self) -> Fingerprints:
        """The fingerprint of each example, shape (examples,)."""
        with open_migrated(self.path, "store", verify=False) as file:
            return file.read_array("token_marks" if self.preprocessing.encoder else "marks")

    def with_token_inputs(self) -> Self:
        """Return this store with the encoder's tokens as its inputs.

        Raises:
            UserError: If the store has no tokens.
        """
        if self.tokens is None:
            raise UserError(
                f"The encoder needs tokens, but this store has only {self.preprocessing} inputs. "
                "Pass the source images, or rebuild the store with --kind photo --encoder."
            )
        return replace(self, inputs=self.tokens, preprocessing=TOKEN_SPEC)

    def count_classes_by_split(self) -> dict[str, int]:
        """Return the number of classes in each of `SPLITS`."""
        return {split: int((self.splits == split).sum()) for split in SPLITS}

    def get_class_index(self, split: str) -> ClassIndex:
        """Index the classes of one split.

        Args:
            split: "train", "validation" (or "val"), "test" or "all".

        Returns:
            An index that reaches neither duplicates nor the rows of other splits.

        Raises:
            UserError: If `split` is unknown.
        """
        if split == "val":
            split = "validation"
        if split not in (*SPLITS, "all"):
            raise UserError(f"Unknown split {split!r}. Choose from {', '.join(SPLITS)} or all.")
        rows = np.arange(len(self.inputs))
        index = ClassIndex(self.names, self.groups, self.offsets[:-1], self.distinct_counts, rows)
        return index if split == "all" else index.select_classes(self.splits == split)

    def describe(self) -> dict[str, Any]:
        """Return the JSON-serializable summary that `reptile inspect` prints."""
        class_sizes = np.diff(self.offsets)
        return {
            "source": self.source,
            "synthetic": self.is_synthetic,
            "classes": len(self.names),
            "examples": len(self.inputs),
            "groups": len(set(self.groups) - {""}),
            "splits": self.count_classes_by_split(),
            "class_size": {"least": int(class_sizes.min()), "most": int(class_sizes.max())},
            "preprocessing": self.preprocessing.to_dict(),
            "encoder": None if self.tokens is None else TOKEN_SPEC.encoder,
            "checksum": self.checksum,
            "notes": list(self.messages),
        }

    def _hash_data(self, examples: AnyArray) -> str:
        digest = hashlib.sha256(to_json(self.preprocessing.to_dict()))
        for array in (examples, self.offsets, self.distinct_counts, self.groups, self.splits):
            digest.update(array.data)
        for table_array in (self.targets, self.timestamps):
            if table_array is not None:
                digest.update(table_array.data)
        return digest.hexdigest()


@dataclass(frozen=True, kw_only=True)
class StoreContents:
    """What a builder writes. `Store` documents the fields; example arrays are in class order."""

    input_spec: InputSpec
    source: str
    is_synthetic: bool
    requested_split: str | None
    is_random_split: bool
    messages: Sequence[str]
    names: Sequence[str]
    groups: Sequence[str]
    splits: Sequence[str]
    class_sizes: Sequence[int]
    distinct_counts: Sequence[int]
    inputs: SliceableArray
    fingerprints: Fingerprints
    paths: NDArray[np.bytes_]
    tokens: SliceableArray | None = None
    token_fingerprints: Fingerprints | None = None
    targets: Float32Array | None = None
    timestamps: Float64Array | None = None

    def write(self, path: Path) -> None:
        """Write the store to `path` atomically."""
        header = {
            "preprocessing": self.input_spec.to_dict(),
            "source": self.source,
            "synthetic": self.is_synthetic,
            "split": self.requested_split,
            "dealt": self.is_random_split,
            "notes": list(self.messages),
        }
        arrays: Mapping[str, SliceableArray | None] = {
            "names": _encode_strings(self.names),
            "groups": _encode_strings(self.groups),
            "splits": _encode_strings(self.splits),
            "offsets": np.cumsum([0, *self.class_sizes]),
            "distinct": np.array(self.distinct_counts),
            "inputs": self.inputs,
            "marks": self.fingerprints,
            "paths": self.paths,
            "tokens": self.tokens,
            "token_marks": self.token_fingerprints,
            "targets": self.targets,
            "times": self.timestamps,
        }
        present_arrays = {name: array for name, array in arrays.items() if array is not None}
        with open_atomic(path) as file:
            write_hdf5(file, "store", header, present_arrays)


def validate_name_lengths(names: Iterable[str], description: str) -> None:
    """Check that class names, group names or task IDs fit in a store.

    Args:
        names: The strings to check.
        description: What the error message calls one, such as "class name".

    Raises:
        UserError: If one is longer than `MAX_STRING_LENGTH`.
    """
    longest_name = max(names, key=len, default="")
    if len(longest_name) > MAX_STRING_LENGTH:
        raise UserError(
            f"The {description} {longest_name[:40]!r}... has {len(longest_name):,} characters; "
            f"the limit is {MAX_STRING_LENGTH}. Shorten it."
        )


def encode_paths(paths: Iterable[str]) -> NDArray[np.bytes_]:
    """Encode `paths` for a store. They are informational, so a long one keeps only its end."""
    return _encode_strings(path[-MAX_STRING_LENGTH:] for path in paths)


def get_replica_path(checksum: str) -> Path:
    """Return the cache path for a local copy of the remote store with `checksum`."""
    return get_cache_directory("copies") / f"{checksum}.h5"


def is_valid_store(path: Path) -> bool:
    """Return whether `path` is a store whose checksum matches."""
    try:
        with open_hdf5(path, "store"):
            return True
    except UserError:
        return False


def read_store_checksum(path: AnyPath) -> str:
    """Return the checksum recorded in the store at `path`, leaving no file open or mapped."""
    with open_hdf5(path, "store", verify=False) as file:
        return file.checksum


def _download_store(remote_path: AnyPath) -> Path:
    replica_path = get_replica_path(read_store_checksum(remote_path))
    if not is_valid_store(replica_path):
        with remote_path.open("rb") as remote_file, open_atomic(replica_path) as replica_file:
            shutil.copyfileobj(remote_file, replica_file)
    return replica_path


def _map_optional_array(file: Hdf5File, name: str) -> AnyArray | None:
    return file.memory_map_array(name) if name in file.arrays else None


def _encode_strings(strings: Iterable[str]) -> NDArray[np.bytes_]:
    # UTF-8 under any locale. The error handler preserves the undecodable bytes of file names.
    return np.array([string.encode(errors="surrogateescape") for string in strings])


def _read_strings(file: Hdf5File, name: str) -> NDArray[np.str_]:
    encoded_strings = file.read_array(name).tolist()
    return np.array([string.decode(errors="surrogateescape") for string in encoded_strings])
