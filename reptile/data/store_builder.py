"""Choosing and running the builder for a source."""

import logging
from pathlib import Path

from reptile.config import DataConfig
from reptile.data.classification_builder import write_classification_store
from reptile.data.example_reader import CPU_READER, ExampleReader
from reptile.data.input_spec import TableSchema
from reptile.data.regression_builder import write_regression_store
from reptile.data.sources.base import DataSource
from reptile.data.sources.synthetic import SINE_COLUMNS, make_sine_table
from reptile.data.tabular.frame import ColumnTable
from reptile.errors import UserError
from reptile.system.progress import report_phase

logger = logging.getLogger(__name__)


def write_store(
    source: DataSource,
    path: Path,
    data_config: DataConfig,
    schema: TableSchema | None = None,
    reader: ExampleReader = CPU_READER,
) -> None:
    """Build a store at a local path, and log the build's messages.

    Args:
        source: The data.
        path: The store to write. It is replaced atomically, and not left open.
        data_config: The build settings.
        schema: For a table, a model's columns and their encoding.
        reader: Preprocesses the examples of a classification source.

    Raises:
        UserError: If the source or `data_config` is invalid, or `path` cannot be written.
    """
    if is_regression_source(source, data_config, schema):
        messages = _write_table(source, path, data_config, schema)
    else:
        messages = write_classification_store(source, path, data_config, reader)
    for message in messages:
        logger.info(message)


def is_regression_source(
    source: DataSource, data_config: DataConfig, schema: TableSchema | None
) -> bool:
    """Return whether `write_store` reads `source` as a table of regression tasks."""
    if not isinstance(source, str | Path | tuple | list):
        return True
    columns = (data_config.task, data_config.target, data_config.order, data_config.ignore)
    return source == "sines" or schema is not None or any(columns)


def _write_table(
    source: DataSource, path: Path, data_config: DataConfig, schema: TableSchema | None
) -> list[str]:
    if isinstance(source, tuple | list):
        raise UserError(
            "Pass a table as a path, a data frame or a mapping of columns, "
            f"not as a {type(source).__name__}."
        )
    is_synthetic = isinstance(source, str) and source == "sines"
    if is_synthetic:
        data_config = data_config.model_copy(update=SINE_COLUMNS)
    with report_phase("Reading the table"):
        table = make_sine_table() if is_synthetic else ColumnTable.from_source(source)
        return write_regression_store(table, path, data_config, schema, is_synthetic=is_synthetic)
