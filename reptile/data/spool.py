"""A build's preprocessed examples on disk, which let it resume and bound its peak disk use.

Examples are appended to partitions by their estimated position in the store. Writing the store
therefore consumes one partition after another, and deletes each as soon as it is copied.
"""

import glob
import math
import shutil
import struct
import tempfile
import time
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import accumulate
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

import numpy as np

from reptile.data.encoder.weights import TOKEN_SPEC
from reptile.data.input_spec import InputSpec
from reptile.data.preprocessors import PreprocessedExample
from reptile.errors import UserError
from reptile.system.arrays import AnyArray
from reptile.system.locking import LockHeldError, lock_file

KEY_BYTES = 16
PEAK_DISK_RATIO = 1.2  # one partition, the retained pixels and the headers, besides the store
PARTITION_SUFFIXES = (".inputs", ".tokens")

_PARTITION_COUNT = 16
# Pixels up to this fraction of the tokens' size are deleted with the tokens, which are copied
# last. A build that is killed while it copies them then keeps the partitions that remain.
_MAX_RETAINED_PIXEL_FRACTION = 0.08
_MIN_SECONDS_TO_KEEP = 30  # a build that fails sooner on invalid input leaves nothing behind
_HEADER = struct.Struct(f"<{KEY_BYTES}s32sQQ")  # key, digest, fingerprint, token fingerprint
_CHECKSUM = struct.Struct("<I")  # CRC-32 of the header, the input and the tokens
_LOCK_FILE = "lock"


class SpoolRecord(NamedTuple):
    """Where an example is spooled, and its hashes as in `PreprocessedExample`."""

    partition: str
    row_index: int
    digest: bytes
    fingerprint: int
    token_fingerprint: int


@contextmanager
def open_build_directory(store_path: Path) -> Iterator[Path]:
    """Lock the working directory of a build, which holds the partitions of any earlier attempt.

    It is beside the store, because the system's temporary directory may be small or in memory.
    Its partitions are kept if the block is interrupted, or fails after substantial work.

    Args:
        store_path: The store to build.

    Yields:
        The directory.
    """
    directory = store_path.with_name(f".reptile-{store_path.name}.build")
    is_resumed = directory.exists()
    directory.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        stack.callback(_delete_if_empty, directory)
        try:
            stack.enter_context(lock_file(directory / _LOCK_FILE))
        except LockHeldError:  # several processes may build one source into the cache
            private_directory = tempfile.TemporaryDirectory(
                prefix=".reptile-", dir=directory.parent
            )
            directory = Path(stack.enter_context(private_directory))
        else:
            if is_resumed:
                _delete_leftovers(directory, store_path)
        start_time = time.monotonic()
        keeps_partitions = True
        try:
            yield directory
            keeps_partitions = False
        except UserError, OSError:
            keeps_partitions = is_resumed or time.monotonic() - start_time > _MIN_SECONDS_TO_KEEP
            raise
        finally:
            for path in directory.iterdir():
                if not (keeps_partitions and path.suffix in PARTITION_SUFFIXES):
                    with suppress(OSError):  # Windows cannot delete the held lock
                        path.unlink()


class Spool:
    """The partitions in a build directory. Leaving its context closes their files.

    Attributes:
        records: The record of each example, or None until it is spooled.
    """

    def __init__(
        self,
        directory: Path,
        input_spec: InputSpec,
        keys: Sequence[bytes],
        labels: Sequence[str],
        *,
        has_tokens: bool,
    ) -> None:
        """Recover the records that an earlier attempt wrote for the same keys.

        Args:
            directory: From `open_build_directory`.
            input_spec: The stored inputs.
            keys: For each example, KEY_BYTES that change with its content and preprocessing.
            labels: The class name of each example.
            has_tokens: Whether examples have tokens.
        """
        self._directory = directory
        self._input_spec = input_spec
        self._input_bytes = count_input_bytes(input_spec)
        self._token_bytes = count_input_bytes(TOKEN_SPEC) if has_tokens else 0
        self._record_bytes = _HEADER.size + self._input_bytes + _CHECKSUM.size
        self._keys = keys
        self._labels = labels
        self._class_sizes = Counter(sorted(labels))
        class_starts = accumulate(self._class_sizes.values(), initial=0)
        self._class_starts = dict(zip(self._class_sizes, class_starts, strict=False))
        self._row_counts: Counter[str] = Counter()
        self._files: dict[str, BinaryIO] = {}
        recovered = self._recover_records()
        self.records = [recovered.get(key) for key in keys]
        self._digests = {record.digest for record in recovered.values()}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._close_files()

    def append_example(self, index: int, example: PreprocessedExample) -> None:
        """Write `example`, the one at `index`, so that it survives the death of this process."""
        partition = self._select_partition(self._labels[index], example.digest)
        hashes = (example.digest, example.fingerprint, example.token_fingerprint)
        content = _HEADER.pack(self._keys[index], *hashes) + example.stored_input.tobytes()
        checksum = zlib.crc32(content)
        if example.tokens is not None:
            tokens = example.tokens.tobytes()
            checksum = zlib.crc32(tokens, checksum)
            self._append_bytes(f"{partition}.tokens", tokens)
        self._append_bytes(f"{partition}.inputs", content + _CHECKSUM.pack(checksum))
        self.records[index] = SpoolRecord(partition, self._row_counts[partition], *hashes)
        self._row_counts[partition] += 1
        self._digests.add(example.digest)

    def consume_records(
        self, records: Sequence[SpoolRecord]
    ) -> tuple[_SpooledArray, _SpooledArray | None]:
        """Return the inputs and the tokens of `records`, to be read once and in that order."""
        self._close_files()
        input_layout = _RowLayout(".inputs", self._record_bytes, _HEADER.size, self._input_spec)
        retains_inputs = self._input_bytes <= _MAX_RETAINED_PIXEL_FRACTION * self._token_bytes
        deleted_suffixes = () if retains_inputs else (".inputs",)
        inputs = _SpooledArray(self._directory, records, input_layout, deleted_suffixes)
        if not self._token_bytes:
            return inputs, None
        token_layout = _RowLayout(".tokens", self._token_bytes, 0, TOKEN_SPEC)
        return inputs, _SpooledArray(self._directory, records, token_layout, PARTITION_SUFFIXES)

    def _select_partition(self, label: str, digest: bytes) -> str:
        """A store is sorted by class, then duplicates last, then by digest, which is uniform."""
        class_offset = self._class_sizes[label] * digest[0] // 256
        index = (self._class_starts[label] + class_offset) * _PARTITION_COUNT // len(self._labels)
        return f"duplicates-{index}" if digest in self._digests else f"distinct-{index}"

    def _append_bytes(self, name: str, content: bytes) -> None:
        if name not in self._files:
            self._files[name] = (self._directory / name).open("ab")
        self._files[name].write(content)
        self._files[name].flush()

    def _close_files(self) -> None:
        while self._files:
            self._files.popitem()[1].close()

    def _recover_records(self) -> dict[bytes, SpoolRecord]:
        current_keys = set(self._keys)
        records = {}
        paths = [path for path in self._directory.iterdir() if path.suffix in PARTITION_SUFFIXES]
        for partition in sorted({path.stem for path in paths}):
            row_count = 0
            with (
                (self._directory / f"{partition}.inputs").open("a+b") as input_file,
                (self._directory / f"{partition}.tokens").open("a+b") as token_file,
            ):
                for key, record in self._read_valid_records(partition, input_file, token_file):
                    if key in current_keys:
                        records[key] = record
                        row_count = record.row_index + 1
                input_file.truncate(row_count * self._record_bytes)
                token_file.truncate(row_count * self._token_bytes)
            self._row_counts[partition] = row_count
        return records

    def _read_valid_records(
        self, partition: str, input_file: BinaryIO, token_file: BinaryIO
    ) -> Iterator[tuple[bytes, SpoolRecord]]:
        """Yield each key and record, up to the first that is incomplete or corrupt."""
        input_file.seek(0)
        token_file.seek(0)
        for row_index, row in enumerate(iter(lambda: input_file.read(self._record_bytes), b"")):
            content = row[: -_CHECKSUM.size]
            checksum = zlib.crc32(token_file.read(self._token_bytes), zlib.crc32(content))
            if len(row) < self._record_bytes or not row.endswith(_CHECKSUM.pack(checksum)):
                return
            key, *hashes = _HEADER.unpack_from(content)
            yield key, SpoolRecord(partition, row_index, *hashes)


class _RowLayout(NamedTuple):
    """Where the rows of one array lie in a partition's files."""

    suffix: str
    stride_bytes: int
    offset_bytes: int
    input_spec: InputSpec


class _SpooledArray:
    """A `SliceableArray` of spooled rows, which deletes each partition after its last row."""

    def __init__(
        self,
        directory: Path,
        records: Sequence[SpoolRecord],
        layout: _RowLayout,
        deleted_suffixes: Sequence[str],
    ) -> None:
        self._directory = directory
        self._records = records
        self._layout = layout
        self._deleted_suffixes = deleted_suffixes
        self._unread_counts = Counter(record.partition for record in records)

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self._records), *self._layout.input_spec.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self._layout.input_spec.dtype)

    def __getitem__(self, rows: slice, /) -> AnyArray:
        layout = self._layout
        records = self._records[rows]
        row_bytes = count_input_bytes(layout.input_spec)
        read_counts = Counter(record.partition for record in records)
        block = bytearray()
        with ExitStack() as stack:
            files = {}
            for partition in read_counts:
                path = self._directory / f"{partition}{layout.suffix}"
                files[partition] = stack.enter_context(path.open("rb", buffering=0))
            for record in records:
                file = files[record.partition]
                file.seek(record.row_index * layout.stride_bytes + layout.offset_bytes)
                block += file.read(row_bytes)
        self._unread_counts -= read_counts  # drops the partitions that reach 0
        for partition in read_counts.keys() - self._unread_counts.keys():
            for suffix in self._deleted_suffixes:
                (self._directory / f"{partition}{suffix}").unlink(missing_ok=True)
        return np.frombuffer(block, self.dtype).reshape(-1, *layout.input_spec.shape)


def count_input_bytes(input_spec: InputSpec) -> int:
    """Return the size of one input of `input_spec`."""
    return math.prod(input_spec.shape) * np.dtype(input_spec.dtype).itemsize


def _delete_leftovers(directory: Path, store_path: Path) -> None:
    """Delete the extracted source files and the incomplete store of a killed build."""
    for source_directory in directory.glob("*/"):
        shutil.rmtree(source_directory)
    for partial_path in store_path.parent.glob(f".{glob.escape(store_path.name)}.*.partial"):
        partial_path.unlink(missing_ok=True)


def _delete_if_empty(directory: Path) -> None:
    with suppress(OSError):
        directory.rmdir()
