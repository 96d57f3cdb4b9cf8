"""The public `build` function."""

from pathlib import Path
from typing import Any

from reptile.config import Recipe
from reptile.data.sources.base import DataSource
from reptile.data.store import Store
from reptile.data.store_builder import write_store
from reptile.data.store_cache import open_or_build_store
from reptile.stages.runners import open_runner
from reptile.system.files import resolve_path, translate_remote_errors
from reptile.system.log import suppress_messages
from reptile.system.overwrite_guard import reserve_output_path


def build(
    source: DataSource,
    output: str | Path,
    *,
    force: bool = False,
    device: str = "auto",
    address: str | None = None,
    workers: int | None = None,
    quiet: bool = False,
    **data: Any,
) -> Store:
    """Preprocess a dataset, split it by class or task, and write it as an HDF5 store.

    An interrupted build of images resumes when it is repeated with the same `output`.

    Args:
        source: A directory, zip, manifest, table or .npz file; an s3:// or gs:// prefix of
            images; a dataset name such as "omniglot" or "tfds:NAME"; a pair (inputs, labels); a
            data frame; or a mapping of columns.
        output: The store's local path or object-store URI.
        force: Whether to replace an existing store.
        device: Where the encoder runs: "cpu", "gpu", or "auto" for a GPU if one is usable.
        address: A Ray cluster that reads the examples: HOST:PORT or "auto". Default: none.
        workers: The number of Ray workers, or without `address` of local processes. Default:
            one for each GPU of a cluster, or else for each CPU.
        quiet: Whether to suppress messages and progress.
        **data: A recipe's `data` settings: `kind`, `size`, `color`, `crop`, `encoder`, `split`
            and `classes`; for a manifest `path_column` and `label_column`; for a table `task`,
            `target`, `order` and `ignore`.

    Returns:
        The open store. For a URI, it is the local copy in the cache.

    Raises:
        UserError: If the source or a setting is invalid, or `output` cannot be written, holds
            another kind of file, or is being written by another process.

    Example:
        >>> store = reptile.build("drawings", "drawings.h5", size=28, split="0.8/0.1/0.1")
    """
    overrides = {f"data.{name}": value for name, value in data.items()}
    data_config = Recipe().with_overrides(overrides).data
    output_path = resolve_path(output)
    input_paths = [source] if isinstance(source, str | Path) else []
    with (
        suppress_messages(enabled=quiet),
        reserve_output_path(output_path, "store", overwrite=force, inputs=input_paths),
        open_runner(device, address, workers) as runner,
    ):
        if isinstance(output_path, Path):
            write_store(source, output_path, data_config, reader=runner)
            return Store.open(output_path, verify=False)
        store = open_or_build_store(source, data_config, reader=runner)
        with translate_remote_errors(output_path):
            output_path.fs.put_file(str(store.path), output_path.path)
        return store
