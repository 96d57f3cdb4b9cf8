"""The head node's side of `submit` and `fetch`.

Each runs as a short Ray job, `python -m pipeline.head_node_jobs COMMAND ARGUMENT...`, and prints
its result as the last line of the log.
"""

import base64
import io
import sys
import zipfile
from collections.abc import Callable
from importlib import resources

from reptile.data.store import Store, get_replica_path, is_valid_store
from reptile.errors import UserError
from reptile.system.files import open_atomic, write_file
from reptile.system.locking import is_directory_locked
from reptile.training.run_directory import OUTPUT_FILES, RESULT_FILE, resolve_run_directory

# A part of a store is uploaded as a data file in this package, through Ray's py_modules.
PART_PACKAGE = "reptile_store_part"
PART_FILE = "bytes"
STORE_MISSING = "missing"


def find_store(checksum: str) -> str:
    """Return the path of the valid cached store with `checksum`, or else STORE_MISSING."""
    store_path = get_replica_path(checksum)
    return str(store_path) if is_valid_store(store_path) else STORE_MISSING


def receive_store_part(checksum: str, part_index: str, part_count: str) -> str:
    """Save the uploaded part of a store, and join all parts after the last.

    Args:
        checksum: The store's checksum.
        part_index: The part's zero-based index, in decimal.
        part_count: The number of parts, in decimal.

    Returns:
        The store's path after the last part, and STORE_MISSING before it.

    Raises:
        UserError: If the joined file is corrupt.
    """
    store_path = get_replica_path(checksum)
    part_paths = [
        store_path.with_suffix(f".{index}-of-{part_count}") for index in range(int(part_count))
    ]
    received_path = part_paths[int(part_index)]
    write_file(received_path, (resources.files(PART_PACKAGE) / PART_FILE).read_bytes())
    if received_path != part_paths[-1]:
        return STORE_MISSING
    with open_atomic(store_path) as file:
        for part_path in part_paths:
            file.write(part_path.read_bytes())
            part_path.unlink()
    return str(Store.open(store_path).path)


def archive_run(path: str) -> str:
    """Encode a run's output files as text, since only a job's log reaches the client.

    Args:
        path: The run directory, as given to `train --out`.

    Returns:
        A ZIP archive of OUTPUT_FILES, in Base64.

    Raises:
        UserError: If the run has not finished.
    """
    run_directory = resolve_run_directory(path)
    if not (run_directory / RESULT_FILE).exists():
        if is_directory_locked(run_directory):
            raise UserError(
                f"The job that writes {run_directory} is still running. Fetch it after it ends."
            )
        raise UserError(f"There is no finished run at {run_directory}, and no job is writing one.")
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in OUTPUT_FILES:
            archive.writestr(name, (run_directory / name).read_bytes())
    return base64.b64encode(buffer.getvalue()).decode()


_COMMANDS: dict[str, Callable[..., str]] = {
    "find-store": find_store,
    "receive-store-part": receive_store_part,
    "archive-run": archive_run,
}

if __name__ == "__main__":
    command, *arguments = sys.argv[1:]
    try:
        print(_COMMANDS[command](*arguments))
    except (UserError, OSError) as error:
        print(error)
        sys.exit(2)  # JobClient.run_helper_job raises this as a UserError on the client.
