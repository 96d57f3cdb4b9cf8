"""Listing and reading the files under an object-store prefix."""

from dataclasses import dataclass

from reptile.errors import UserError
from reptile.system.files import resolve_path, translate_remote_errors

# S3's and Cloud Storage's names for the metadata that changes when an object is replaced.
_VERSION_KEYS = ("size", "ETag", "generation", "LastModified", "mtime")


@dataclass(frozen=True)
class RemoteFile:
    """The content of a `LazyInput` that any process with credentials can read.

    Attributes:
        uri: The object's full URI.
        version: Changes when the object is replaced. Empty if it was not listed.
    """

    uri: str
    version: str = ""

    def __call__(self) -> bytes:
        """Download the object.

        Raises:
            UserError: If it is missing, or the object store cannot be reached.
        """
        from fsspec.core import url_to_fs

        with translate_remote_errors(self.uri):
            file_system, path = url_to_fs(self.uri, use_listings_cache=False)
            try:
                return bytes(file_system.cat_file(path))
            except FileNotFoundError:
                raise UserError(f"{self.uri} does not exist.") from None


def is_remote_prefix(uri: str) -> bool:
    """Return whether there are objects under `uri`, as in a directory.

    Raises:
        UserError: If the object store cannot be reached.
    """
    with translate_remote_errors(uri):
        return resolve_path(uri).is_dir()


def list_remote_files(prefix: str) -> dict[str, RemoteFile]:
    """List the objects under a prefix, recursively, without reading them.

    Args:
        prefix: A URI with no trailing slash.

    Returns:
        Each file by its path relative to `prefix`, in the order of a sorted directory walk.

    Raises:
        UserError: If `prefix` has no objects, or the object store cannot be reached.
    """
    from fsspec.core import url_to_fs

    if not is_remote_prefix(prefix):
        raise UserError(
            f"There are no objects under {prefix}/. Pass a prefix that contains images; "
            "a zip archive, table or .npz file must be local."
        )
    with translate_remote_errors(prefix):
        file_system, root = url_to_fs(prefix, use_listings_cache=False)
        entries = file_system.find(root, detail=True)
    files = {}
    for path, metadata in entries.items():
        if path.startswith(f"{root}/") and not path.endswith("/"):  # not a directory marker
            relative_path = path.removeprefix(f"{root}/")
            version = ascii([metadata.get(key) for key in _VERSION_KEYS])
            files[relative_path] = RemoteFile(f"{prefix}/{relative_path}", version)
    return {path: files[path] for path in sorted(files, key=_get_walk_order)}


def _get_walk_order(path: str) -> tuple[list[str], str]:
    *directories, name = path.split("/")
    return directories, name
