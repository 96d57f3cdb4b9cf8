"""Opening a store, or building a source into the user's cache."""

import hashlib
import logging
import tempfile
from pathlib import Path

from reptile.config import DataConfig
from reptile.data.example_reader import CPU_READER, ExampleReader
from reptile.data.input_spec import InputSpec, TableSchema
from reptile.data.preprocessors import create_preprocessor
from reptile.data.remote_files import is_remote_prefix
from reptile.data.sources.base import DataSource, ManifestColumns
from reptile.data.sources.registry import (
    SOURCE_FILE_SUFFIXES,
    compute_code_stamp,
    compute_source_stamp,
    get_source_id,
    is_named_source,
)
from reptile.data.store import Store, is_valid_store, read_store_checksum
from reptile.data.store_builder import is_regression_source, write_store
from reptile.errors import UserError
from reptile.system.files import get_cache_directory, is_uri, write_file

logger = logging.getLogger(__name__)


def open_or_build_store(
    data: DataSource | Store,
    data_config: DataConfig,
    required_spec: InputSpec | None = None,
    reader: ExampleReader = CPU_READER,
) -> Store:
    """Return the store of any data, building it only if the cache has no current copy.

    Args:
        data: A store, the path or URI of one, or a source.
        data_config: The settings with which a source is built.
        required_spec: A model's input specification, which overrides `data_config`.
        reader: Preprocesses the examples of a source.

    Returns:
        A store whose `preprocessing` equals `required_spec`, if that is given.

    Raises:
        UserError: If `data` is invalid, or cannot provide the inputs of `required_spec`.
    """
    if required_spec is None:
        return _open_or_build(data, data_config, None, reader)
    preprocessor = create_preprocessor(required_spec)
    required_settings = {"size": None, "color": None} | preprocessor.get_data_settings()
    data_config = data_config.model_copy(update=required_settings)
    store = _open_or_build(data, data_config, required_spec.table, reader)
    if preprocessor.is_pretrained:
        store = store.with_token_inputs()
    if store.preprocessing != required_spec:
        raise UserError(_describe_mismatch(required_spec, store.preprocessing))
    return store


def is_hdf5_path(data: str | Path) -> bool:
    """Return whether `data` names a reptile file to open, as opposed to a source to build."""
    if is_named_source(data):
        return False
    suffix = Path(data).suffix.lower()
    if suffix in (".h5", ".hdf5"):
        return True
    if is_uri(data):
        return not is_remote_prefix(str(data))
    return Path(data).is_file() and suffix not in SOURCE_FILE_SUFFIXES


def _open_or_build(
    data: DataSource | Store,
    data_config: DataConfig,
    schema: TableSchema | None,
    reader: ExampleReader,
) -> Store:
    if isinstance(data, Store):
        return data
    if not isinstance(data, str | Path):
        return _build_in_memory_source(data, data_config, schema, reader)
    if is_hdf5_path(data):
        return Store.open(data)
    return _build_unless_cached(data, data_config, schema, reader)


def _build_in_memory_source(
    source: DataSource, data_config: DataConfig, schema: TableSchema | None, reader: ExampleReader
) -> Store:
    """Cache the store under its checksum, since the source has no name."""
    cache_directory = get_cache_directory("stores")
    with tempfile.TemporaryDirectory(dir=cache_directory) as temporary_directory:
        built_path = Path(temporary_directory, "store.h5")
        write_store(source, built_path, data_config, schema, reader)
        path = cache_directory / f"{read_store_checksum(built_path)}.h5"
        # Windows cannot replace a file that an earlier `Store` still maps.
        if not is_valid_store(path):
            built_path.replace(path)
    return Store.open(path, verify=False)


def _build_unless_cached(
    source: str | Path, data_config: DataConfig, schema: TableSchema | None, reader: ExampleReader
) -> Store:
    cache_key = ascii((get_source_id(source), data_config, schema))
    file_stem = hashlib.sha256(cache_key.encode()).hexdigest()[:24]
    path = get_cache_directory("stores") / f"{file_stem}.h5"
    stamp_path = path.with_suffix(".stamp")
    stamp = compute_code_stamp() + compute_source_stamp(
        source,
        is_image_source=not is_regression_source(source, data_config, schema),
        columns=ManifestColumns(data_config.path_column, data_config.label_column),
    )
    if stamp_path.exists() and stamp_path.read_text() == stamp and is_valid_store(path):
        store = Store.open(path, verify=False)
        for message in store.messages:
            logger.info(message)
        return store
    write_store(source, path, data_config, schema, reader)
    write_file(stamp_path, stamp.encode())
    return Store.open(path, verify=False)


def _describe_mismatch(required_spec: InputSpec, actual_spec: InputSpec) -> str:
    if required_spec.table and actual_spec.table:
        return (
            "This store's columns are not standardized as the model's are. Pass the table itself."
        )
    cause = f"The model takes {required_spec} inputs, but this data has {actual_spec}"
    if "features" in (required_spec.kind, actual_spec.kind):
        return f"{cause}. Use a model that was trained on such data."
    if str(required_spec) == str(actual_spec):
        cause += f" with crop={actual_spec.crop}"
    size, _, channel_count = required_spec.shape
    if required_spec.kind == "ink":
        flag = "--crop" if required_spec.crop else "--no-crop"
    else:
        flag = "--color" if channel_count == 3 else "--grey"
    return (
        f"{cause}. Pass the source images, or rebuild the store with "
        f"--kind {required_spec.kind} --size {size} {flag}."
    )
