"""Reading of zip archives, with limits on their unpacked size."""

import zipfile
import zlib
from functools import lru_cache
from pathlib import Path

from reptile.errors import UserError

MAX_ARCHIVE_BYTES = 1 << 40

_SUPPORTED_COMPRESSION = (
    zipfile.ZIP_STORED,
    zipfile.ZIP_DEFLATED,
    zipfile.ZIP_BZIP2,
    zipfile.ZIP_LZMA,
)
_ENCRYPTED_FLAG = 1


def open_archive(path: Path) -> zipfile.ZipFile:
    """Open a zip archive and validate its central directory.

    Args:
        path: A .zip or .npz file.

    Returns:
        The archive, which the caller closes.

    Raises:
        UserError: If it is corrupt, encrypted, too large or compressed by an unsupported method.
    """
    try:
        archive = zipfile.ZipFile(path, metadata_encoding="utf-8")
    except UnicodeDecodeError:
        raise UserError(
            f"The file names in {path} are not UTF-8. Unzip it and pass the directory."
        ) from None
    except (zipfile.BadZipFile, OSError) as error:
        raise UserError(
            f"{path} is not a directory or a complete zip or .npz file: {error}."
        ) from error
    try:
        _validate_members(path, archive.infolist())
    except UserError:
        archive.close()
        raise
    return archive


@lru_cache(maxsize=4)
def open_cached_archive(path: Path, change_time_ns: int) -> zipfile.ZipFile:
    """Open an archive once in each process, because its central directory is slow to parse.

    Args:
        path: The archive.
        change_time_ns: The file's `st_ctime_ns`, so that a modified archive is opened again.

    Returns:
        The shared archive, which the caller does not close.
    """
    return open_archive(path)


def close_cached_archives() -> None:
    """Empty the cache. Each archive closes as soon as no thread is reading from it."""
    open_cached_archive.cache_clear()


def read_archive_member(path: Path, change_time_ns: int, member_name: str) -> bytes:
    """Return the content of a member of `open_cached_archive(path, change_time_ns)`.

    Raises:
        ValueError: If the member is corrupt.
    """
    try:
        return open_cached_archive(path, change_time_ns).read(member_name)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise ValueError(error) from error


def _validate_members(path: Path, members: list[zipfile.ZipInfo]) -> None:
    if sum(member.file_size for member in members) > MAX_ARCHIVE_BYTES:
        raise UserError(f"{path} unpacks to more than the limit of 1 TiB.")
    for member in members:
        if member.flag_bits & _ENCRYPTED_FLAG:
            raise UserError(f"{path} is encrypted. Unzip it and pass the directory.")
        if member.compress_type not in _SUPPORTED_COMPRESSION:
            raise UserError(
                f"{path} uses an unsupported compression method, such as Deflate64. "
                "Unzip it and pass the directory."
            )
