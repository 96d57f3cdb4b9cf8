import resource
import shutil
from pathlib import Path

import pytest

from reptile import Store
from tests.support.commands import run_reptile


@pytest.mark.parametrize("missing_bytes", [10, 5_000, 200_000])
def test_open_atomic_keeps_old_file_when_disk_is_full(
    drawing_directory, store, tmp_path, missing_bytes
):
    output_path = Path(shutil.copy(store.path, tmp_path))
    size_limit = output_path.stat().st_size - missing_bytes

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (size_limit, size_limit))

    arguments = ("build", drawing_directory, "-o", output_path, "--force")
    process = run_reptile(*arguments, expected_status=2, preexec_fn=limit_file_size)
    lines = process.stderr.splitlines()
    assert len([line for line in lines if not line.startswith("Building")]) == 1
    assert "Cannot write" in process.stderr
    assert list(tmp_path.iterdir()) == [output_path]
    assert Store.open(output_path).checksum == store.checksum
