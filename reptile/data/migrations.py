"""Upgrades files of earlier format versions as they are read. No other module knows them."""

from collections import ChainMap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from reptile.data.fingerprints import Fingerprints, compute_fingerprints
from reptile.system.files import AnyPath
from reptile.system.hdf5 import FORMAT_VERSION, Hdf5File, SliceableArray, open_hdf5


@contextmanager
def open_migrated(path: AnyPath, *kinds: str, verify: bool = True) -> Iterator[Hdf5File]:
    """Open a reptile file of any version, with the header and arrays of the current one.

    The arguments and errors are those of `open_hdf5`. The file is not modified, and `version`
    remains the one that it was written with.
    """
    with open_hdf5(path, *kinds, verify=verify) as file:
        for version in range(file.version, FORMAT_VERSION):
            file = _MIGRATIONS[version](file)
        yield file


def _migrate_version_1(file: Hdf5File) -> Hdf5File:
    header = dict(file.header)
    if file.kind == "store":
        header["dealt"] = False
    if file.kind in ("model", "checkpoint"):
        header["provenance"] = header["provenance"] | {"release": "0.1.0"}
    added_arrays = {}
    if file.kind in ("store", "episodes") and header["preprocessing"]:
        added_arrays["marks"] = _LazyFingerprints(file.arrays["inputs"])
    return replace(file, header=header, arrays=ChainMap(added_arrays, file.arrays))  # type: ignore[arg-type]


@dataclass(frozen=True)
class _LazyFingerprints:
    """Version 1 stored inputs with exactly the preprocessing that defines a fingerprint."""

    inputs: SliceableArray

    def __getitem__(self, rows: slice) -> Fingerprints:
        return compute_fingerprints(self.inputs[rows])


# Each function upgrades a file of its version to the next.
_MIGRATIONS: dict[int, Callable[[Hdf5File], Hdf5File]] = {1: _migrate_version_1}
