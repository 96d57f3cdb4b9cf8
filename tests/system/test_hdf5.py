import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reptile import Model, Store, UserError
from reptile.reporting.inspection import describe_file
from reptile.system.hdf5 import FORMAT_VERSION

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "formats" / "v1"
FILE_NAMES = pytest.mark.parametrize("name", ["store.h5", "model.h5"])
FRACTIONS = st.floats(0, 1, exclude_max=True)


def copy_with_attribute(source, directory, name, value):
    path = shutil.copy(source, directory)
    with h5py.File(path, "r+") as file:
        file.attrs[name] = value
    return path


@FILE_NAMES
@given(fraction=FRACTIONS)
def test_open_hdf5_rejects_truncated_file(tmp_path_factory, name, fraction):
    content = (FIXTURE_DIRECTORY / name).read_bytes()
    path = tmp_path_factory.mktemp("truncated") / name
    path.write_bytes(content[: int(fraction * len(content))])
    with pytest.raises(UserError, match=str(path)):
        describe_file(path)


@FILE_NAMES
@given(fraction=FRACTIONS)
def test_open_hdf5_rejects_flipped_bit_unless_in_padding(tmp_path_factory, name, fraction):
    content = bytearray((FIXTURE_DIRECTORY / name).read_bytes())
    content[int(fraction * len(content))] ^= 0x10
    path = tmp_path_factory.mktemp("flipped") / name
    path.write_bytes(content)
    try:
        is_unchanged_or_rejected = describe_file(path) == (
            describe_file(FIXTURE_DIRECTORY / name) | {"path": str(path)}
        )
    except UserError as error:
        is_unchanged_or_rejected = str(path) in str(error)
    assert is_unchanged_or_rejected


def test_open_hdf5_rejects_malformed_checksum_without_verification(store, tmp_path):
    path = copy_with_attribute(store.path, tmp_path, "checksum", np.bytes_("../elsewhere"))
    with pytest.raises(UserError, match="corrupt"):
        Store.open(path, verify=False)


def test_open_hdf5_rejects_foreign_file(tmp_path):
    with h5py.File(tmp_path / "foreign.h5", "w") as file:
        file["images"] = np.zeros(3)
    with pytest.raises(UserError, match="did not write"):
        Store.open(tmp_path / "foreign.h5")


def test_open_hdf5_rejects_newer_format_version(store, tmp_path):
    path = copy_with_attribute(store.path, tmp_path, "format_version", FORMAT_VERSION + 1)
    with pytest.raises(UserError, match="Upgrade"):
        Store.open(path)


def test_open_hdf5_rejects_other_kind(store):
    with pytest.raises(UserError, match="store file; expected: model"):
        Model.load(store.path)
