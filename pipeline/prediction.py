"""The work of `predict`: finding queries, and printing predictions as they are computed."""

import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import reptile
from pipeline.output import OutputFormat, print_csv, print_json_array
from pipeline.sorting import PredictionSorter
from reptile.data.parallel_reader import LazyInput
from reptile.data.remote_files import RemoteFile
from reptile.data.sources.file_listing import has_image_suffix, list_files
from reptile.data.sources.registry import parse_source_path
from reptile.errors import UserError, escape_control_characters, format_list
from reptile.system.progress import report_phase, report_progress

if TYPE_CHECKING:
    from reptile import Classifier
    from reptile.inference.prediction import Prediction

logger = logging.getLogger("reptile.pipeline")

type NamedPrediction = tuple[str, Prediction]  # the query's path, and its prediction

_REGRESSION_COLUMNS = ("row", "task", "value", "low", "high", "known")


def find_queries(
    query_paths: Sequence[str], support: str | None, sort_directory: Path | None
) -> list[LazyInput]:
    """List the query images, expanding directories, zips and prefixes.

    Args:
        query_paths: Images, directories or zips; or the URIs of images or prefixes.
        support: Path of the support set, if there is one.
        sort_directory: The value of `--sort-into`. If it is inside a query directory, it is
            skipped, because it holds copies from earlier runs.

    Returns:
        The queries, in the order of `query_paths`.

    Raises:
        UserError: If `sort_directory` is inside `support`, or a directory or zip has no images.
    """
    if support and sort_directory and _is_inside(sort_directory, support):
        raise UserError(
            f"--sort-into {sort_directory} is inside --support {support}, so predictions would "
            "become support examples. Choose another directory."
        )
    queries: list[LazyInput] = []
    for path in map(parse_source_path, query_paths):
        if support and _is_inside(path, support):
            logger.warning("The query %s is part of the support set.", path)
        if _is_image_collection(path):
            listing = list_files(path, exclude=[sort_directory] if sort_directory else [])
            queries += [file.input for file in listing.images]
            for message in listing.format_messages():
                logger.info(message)
        else:
            content = RemoteFile(path) if isinstance(path, str) else path
            queries.append(LazyInput(str(path), content))
    return queries


def classify_images(
    classifier: Classifier,
    queries: Sequence[LazyInput],
    top_count: int,
    sort_directory: Path | None,
    output_format: OutputFormat,
) -> None:
    """Print a prediction for each readable query, one batch at a time.

    Args:
        classifier: A fitted classifier.
        queries: The images to classify.
        top_count: Number of labels to print for each query.
        sort_directory: If set, queries are also copied into its class subdirectories.
        output_format: Format of standard output.

    Raises:
        UserError: After all other queries are printed, if some could not be read.
    """
    classes = classifier.classes_.tolist()
    sorter = PredictionSorter(sort_directory, classes) if sort_directory else None
    read_errors: list[UserError] = []

    def generate_predictions() -> Iterator[NamedPrediction]:
        completed_count = 0
        with report_progress("Classifying", len(queries), interleaved_with_stdout=True) as advance:
            for batch in classifier.predict_batches(queries):
                predictions = batch.get_predictions(classifier.state, top_count)
                for query, prediction in zip(batch.inputs, predictions, strict=True):
                    if sorter:
                        sorter.copy_query(query, prediction)
                    yield query.name, prediction
                read_errors.extend(batch.errors)
                completed_count += len(batch.inputs) + len(batch.errors)
                advance(completed_count)

    match output_format:
        case OutputFormat.JSON:
            _print_labels_as_json(generate_predictions(), include_top=top_count > 1)
        case OutputFormat.CSV:
            _print_labels_as_csv(generate_predictions(), min(top_count, len(classes)))
        case OutputFormat.TEXT:
            _print_labels_as_text(generate_predictions(), classes)
    if read_errors:
        raise UserError("\n".join(map(str, read_errors)))


def predict_table(
    query_table: str,
    support_table: str | None,
    model: str,
    device: str,
    output_format: OutputFormat,
) -> None:
    """Print the predicted value and 90% prediction interval of each row of a table.

    Args:
        query_table: The rows to predict.
        support_table: Rows with target values. If None, the prior predicts every row.
        model: Path of a regression model or its run directory.
        device: "auto", "cpu" or "gpu".
        output_format: Format of standard output.
    """
    with report_phase("Predicting"):
        regressor = reptile.Regressor(model, device=device)
        regressor.fit(Path(support_table) if support_table else None)
        predictions = regressor.estimate(Path(query_table))
    unsupported_tasks = sorted(set(predictions.task[predictions.known == 0].tolist()))
    if unsupported_tasks:
        names = format_list([repr(task) for task in unsupported_tasks])
        logger.warning("Tasks with no support rows are predicted from the prior: %s.", names)
    columns = (
        predictions.row,
        predictions.task,
        predictions.value,
        predictions.low,
        predictions.high,
        predictions.known,
    )
    rows = zip(*(column.tolist() for column in columns), strict=True)
    match output_format:
        case OutputFormat.JSON:
            print_json_array(dict(zip(_REGRESSION_COLUMNS, row, strict=True)) for row in rows)
        case OutputFormat.CSV:
            print_csv(_REGRESSION_COLUMNS, rows)
        case OutputFormat.TEXT:
            _print_values_as_text(rows, float((predictions.high - predictions.low).min()))


def _is_image_collection(path: str | Path) -> bool:
    if isinstance(path, str):
        return not has_image_suffix(path)
    return path.is_dir() or path.suffix.lower() == ".zip"


def _is_inside(path: str | Path, directory: str) -> bool:
    # As a Path, a URI keeps its components, so two URIs compare correctly too.
    return Path(path).resolve().is_relative_to(Path(directory).resolve())


def _print_labels_as_json(predictions: Iterable[NamedPrediction], *, include_top: bool) -> None:
    def format_record(path: str, prediction: Prediction) -> dict[str, Any]:
        record: dict[str, Any] = {
            "path": path,
            "label": str(prediction.label),
            "probability": prediction.probability,
            "match": prediction.match,
        }
        if include_top:
            record["top"] = [
                {"label": str(label), "probability": probability}
                for label, probability in prediction.top
            ]
        return record

    print_json_array(format_record(path, prediction) for path, prediction in predictions)


def _print_labels_as_csv(predictions: Iterable[NamedPrediction], top_count: int) -> None:
    def format_cells(path: str, prediction: Prediction) -> list[object]:
        match = "true" if prediction.match else "false"
        cells: list[object] = [path, str(prediction.label), prediction.probability, match]
        for label, probability in prediction.top[1:]:
            cells += [str(label), probability]
        return cells

    header = ["path", "label", "probability", "match"]
    for rank in range(2, top_count + 1):
        header += [f"label_{rank}", f"probability_{rank}"]
    print_csv(header, (format_cells(path, prediction) for path, prediction in predictions))


def _print_labels_as_text(
    predictions: Iterable[NamedPrediction], classes: Sequence[object]
) -> None:
    from rich.cells import cell_len

    def get_display_width(label: object) -> int:
        return cell_len(escape_control_characters(str(label)))

    label_width = max(map(get_display_width, (*classes, "label")))

    def print_row(label: object, probability: str, match: str, path: str) -> None:
        padding = " " * (label_width - get_display_width(label))
        line = f"{label!s}{padding}  {probability:>11}  {match:13}  {path}"
        print(escape_control_characters(line).rstrip())

    print_row("label", "probability", "match", "path")
    for path, prediction in predictions:
        match = "yes" if prediction.match else "NONE OF THESE"
        print_row(prediction.label, f"{prediction.probability:.1%}", match, path)
        for label, probability in prediction.top[1:]:
            print_row(label, f"{probability:.1%}", "runner-up", "")


def _print_values_as_text(rows: Iterable[Sequence[Any]], min_interval_width: float) -> None:
    # Enough decimals to show the narrowest interval to two significant figures.
    decimal_count = max(0, 1 - math.floor(math.log10(min_interval_width or 1)))
    print(f"{'row':>7} {'value':>12} {'low':>12} {'high':>12} {'known':>6}  task")
    for row_number, task, *values, support_count in rows:
        cells = " ".join(f"{value:12.{decimal_count}f}" for value in values)
        line = f"{row_number:7} {cells} {support_count:6}  {task}"
        print(escape_control_characters(line).rstrip())
