"""The HDF5 envelope of every reptile file: a kind, a version, a header, arrays and a checksum."""

import hashlib
import io
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Protocol

import h5py
import numpy as np

from reptile.errors import UserError
from reptile.system.arrays import AnyArray
from reptile.system.files import AnyPath, translate_remote_errors

FORMAT_VERSION = 2
_FORMAT_PREFIX = b"reptile-"
_BLOCK_BYTES = 1 << 23
_HDF5_ERRORS = (OSError, KeyError, ValueError, RuntimeError, OverflowError)


class SliceableArray(Protocol):
    """An array that may not fit in memory, and is read one slice of rows at a time."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each axis."""

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the elements."""

    def __getitem__(self, rows: slice, /) -> AnyArray: ...


class CorruptFileError(UserError):
    """A file that cannot be parsed, or whose checksum does not match."""


@dataclass(frozen=True)
class Hdf5File:
    """An open file. `arrays` can be read only until it is closed."""

    path: AnyPath
    kind: str
    version: int
    header: dict[str, Any]
    checksum: str
    arrays: Mapping[str, Any]  # each is a SliceableArray

    def read_array(self, name: str) -> AnyArray:
        """Read the array `name` into memory."""
        return np.asarray(self.arrays[name][:])

    def read_optional_array(self, name: str) -> AnyArray | None:
        """Read the array `name` into memory, or return None if the file has none."""
        return self.read_array(name) if name in self.arrays else None

    def memory_map_array(self, name: str) -> AnyArray:
        """Map the array `name` of a local file, so that processes share it in the page cache.

        Raises:
            UserError: If the array is not stored contiguously.
        """
        assert isinstance(self.path, Path)
        dataset = self.arrays[name]
        offset = dataset.id.get_offset()
        if offset is None:
            raise UserError(f"{self.path} was repacked with chunks or compression. Rebuild it.")
        return np.asarray(np.memmap(self.path, dataset.dtype, "r", offset, dataset.shape))


def write_hdf5(
    file: BinaryIO, kind: str, header: Mapping[str, Any], arrays: Mapping[str, SliceableArray]
) -> None:
    """Write a reptile file. The same content always gives the same bytes.

    Args:
        file: Seekable file, open for reading and writing.
        kind: What the file holds, such as "store" or "model".
        header: Metadata that can be encoded as JSON.
        arrays: Data sets by name.
    """
    header_bytes = json.dumps(header, sort_keys=True).encode()
    recorder = _WriteErrorRecorder(file)
    with _create_hdf5(recorder) as root:
        for name, array in sorted(arrays.items()):
            dataset = root.create_dataset(name, array.shape, array.dtype, track_times=False)
            for rows in _iterate_blocks(array):
                dataset[rows] = array[rows]
                recorder.raise_error()
        root.attrs["format"] = np.bytes_(_FORMAT_PREFIX + kind.encode())
        root.attrs["format_version"] = FORMAT_VERSION
        root.attrs["header"] = np.bytes_(header_bytes)
        root.attrs["checksum"] = np.bytes_(_compute_checksum(header_bytes, root))
    recorder.raise_error()


def serialize_hdf5(
    kind: str, header: Mapping[str, Any], arrays: Mapping[str, SliceableArray]
) -> bytes:
    """Return the bytes that `write_hdf5` writes for these arguments."""
    buffer = io.BytesIO()
    write_hdf5(buffer, kind, header, arrays)
    return buffer.getvalue()


@contextmanager
def open_hdf5(path: AnyPath, *kinds: str, verify: bool = True) -> Iterator[Hdf5File]:
    """Open a reptile file as it was written. `data.migrations` upgrades older versions.

    Args:
        path: Local path or URI.
        *kinds: The kinds of file that the caller accepts.
        verify: Whether to compare the checksum, which reads the whole file.

    Yields:
        The open file.

    Raises:
        CorruptFileError: If the file cannot be parsed, or its checksum does not match.
        UserError: If it is missing or unreachable, or has another kind or a newer version.
    """
    expected_kind = " or ".join(kinds)
    if not path.is_file():
        raise UserError(f"There is no {expected_kind} at {path}.")
    with _open_for_reading(path) as file, ExitStack() as stack:
        try:
            root = stack.enter_context(h5py.File(file, "r"))
            opened = _read_envelope(path, root, kinds, verify=verify)
        except UserError:
            raise
        except _HDF5_ERRORS as error:
            raise CorruptFileError(
                f"{path} is corrupt or is not a reptile {expected_kind}: {error}. "
                "Copy it again or rebuild it."
            ) from error
        yield opened


def read_file_kind(path: AnyPath) -> str:
    """Return the kind that the file at `path` declares, "foreign HDF5 file" or "corrupt"."""
    with _open_for_reading(path) as file:
        try:
            with h5py.File(file, "r") as root:
                return _get_declared_kind(root.attrs) or "foreign HDF5 file"
        except _HDF5_ERRORS:
            return "corrupt"


def _read_envelope(
    path: AnyPath, root: h5py.File, kinds: tuple[str, ...], *, verify: bool
) -> Hdf5File:
    attributes = dict(root.attrs)
    kind = _get_declared_kind(attributes)
    if kind is None:
        raise UserError(
            f"{path} is an HDF5 file that reptile did not write. "
            "`reptile build` writes stores and `reptile train` writes models."
        )
    if kind not in kinds:
        raise UserError(f"{path} is a reptile {kind} file; expected: {' or '.join(kinds)}.")
    version = int(attributes["format_version"])
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade reptile."
        )
    header_bytes = bytes(attributes["header"])
    checksum = attributes["checksum"].decode()
    # Checked even without `verify`, because the checksum names files in the cache.
    is_well_formed = re.fullmatch("[0-9a-f]{64}", checksum)
    if not is_well_formed or (verify and _compute_checksum(header_bytes, root) != checksum):
        raise ValueError("its checksum does not match")
    return Hdf5File(path, kind, version, json.loads(header_bytes), checksum, root)


def _get_declared_kind(attributes: Mapping[str, Any]) -> str | None:
    label = attributes.get("format")
    if isinstance(label, bytes) and label.startswith(_FORMAT_PREFIX):
        return label.removeprefix(_FORMAT_PREFIX).decode()
    return None


class _ReadErrorRecorder(io.RawIOBase):
    """Records a failed read, which HDF5 would misreport as corruption."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self.error_message = ""

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return int(self._file.seek(offset, whence))

    def tell(self) -> int:
        return int(self._file.tell())

    def readinto(self, buffer: Any) -> int:
        try:
            return int(self._file.readinto(buffer))
        except Exception as error:
            # Only the text is kept: a traceback would retain HDF5 handles, which crash at exit.
            self.error_message = str(error) or type(error).__name__
            return 0


@contextmanager
def _open_for_reading(path: AnyPath) -> Iterator[_ReadErrorRecorder]:
    with translate_remote_errors(path):
        file = path.open("rb")
    with file:
        recorder = _ReadErrorRecorder(file)
        try:
            yield recorder
        finally:
            if recorder.error_message:
                raise UserError(f"Cannot reach {path}: {recorder.error_message}")


class _WriteErrorRecorder:
    """Defers a failed write, such as on a full disk: HDF5 cannot close a file that raises."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._error_arguments: tuple[Any, ...] | None = None

    def __getattr__(self, name: str) -> Callable[..., Any]:
        method = getattr(self._file, name)

        def call_until_error(*arguments: Any) -> Any:
            if self._error_arguments is None:
                try:
                    return method(*arguments)
                except OSError as error:
                    # A traceback would retain HDF5's buffers after it has freed them.
                    self._error_arguments = error.args
            return len(arguments[0]) if name in ("write", "readinto") else 0

        return call_until_error

    def raise_error(self) -> None:
        if self._error_arguments is not None:
            raise OSError(*self._error_arguments)


def _create_hdf5(file: _WriteErrorRecorder) -> h5py.File:
    access = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
    access.set_fileobj_driver(h5py.h5fd.fileobj_driver, file)
    access.set_fclose_degree(h5py.h5f.CLOSE_STRONG)
    access.set_libver_bounds(h5py.h5f.LIBVER_V110, h5py.h5f.LIBVER_V110)  # checksums its metadata
    creation = h5py.h5p.create(h5py.h5p.FILE_CREATE)
    creation.set_obj_track_times(False)  # keeps the bytes reproducible
    return h5py.File(h5py.h5f.create(repr(file).encode(), fcpl=creation, fapl=access))


def _compute_checksum(header_bytes: bytes, arrays: Mapping[str, SliceableArray]) -> str:
    digest = hashlib.sha256(header_bytes)
    for name in sorted(arrays):
        array = arrays[name]
        digest.update(f"{name} {array.dtype.str} {array.shape}".encode())
        for rows in _iterate_blocks(array):
            digest.update(array[rows].tobytes())
    return digest.hexdigest()


def _iterate_blocks(array: SliceableArray) -> Iterator[slice]:
    bytes_per_row = array.dtype.itemsize * math.prod(array.shape[1:])
    rows_per_block = max(1, _BLOCK_BYTES // bytes_per_row)
    for start in range(0, array.shape[0], rows_per_block):
        yield slice(start, start + rows_per_block)
