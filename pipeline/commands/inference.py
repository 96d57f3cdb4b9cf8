"""`predict`, `fit`, `check`, `export` and `demo`: the commands that take a support set."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import reptile
from pipeline.commands import options
from pipeline.output import OutputFormat, escape_lines, print_result
from reptile.errors import UserError
from reptile.system.process import block_optional_imports

if TYPE_CHECKING:
    from reptile import Classifier

ExamplesArgument = Annotated[str, Argument(metavar="EXAMPLES", description=options.LABELED_IMAGES)]


@dataclass(frozen=True, kw_only=True)
class _ClassifierOptions:
    """The options that configure a new classifier."""

    model: str | None
    kind: str | None
    adapt: bool
    path_column: str | None
    label_column: str | None
    device: str = "auto"
    cluster_address: str | None = None
    worker_count: int | None = None

    def fit_or_load(self, support: str | None, classifier_path: str | None) -> Classifier:
        runner_options: dict[str, Any] = {
            "device": self.device,
            "address": self.cluster_address,
            "workers": self.worker_count,
        }
        if support and not classifier_path:
            classifier = reptile.Classifier(
                self.model, kind=self.kind, adapt=self.adapt, **runner_options
            )
            return classifier.fit_folder(
                support, path_column=self.path_column, label_column=self.label_column
            )
        if support or not classifier_path:
            raise UserError("Specify exactly one of --support EXAMPLES and --classifier FILE.")
        _reject_flags(self.get_flag_usage(), "a saved classifier")
        return _load_classifier(classifier_path).set_params(**runner_options)

    def get_flag_usage(self) -> dict[str, object]:
        """Return a value for each flag that is truthy if the flag was given."""
        return {
            "--model": self.model,
            "--kind": self.kind,
            "--no-adapt": not self.adapt,
            "--path-column": self.path_column,
            "--label-column": self.label_column,
        }


def predict_queries(
    query_paths: Annotated[
        list[str],
        Argument(metavar="QUERY", description="Images, directories, zips or URIs; or one table."),
    ],
    *,
    support: options.SupportOption = None,
    classifier_path: options.ClassifierOption = None,
    model: options.ModelOption = None,
    kind: options.KindOption = None,
    adapt: options.AdaptOption = True,
    path_column: options.PathColumnOption = None,
    label_column: options.LabelColumnOption = None,
    top_count: Annotated[
        int, Option("--top", ge=1, metavar="K", description="Print the K most probable labels.")
    ] = 1,
    sort_directory: Annotated[
        Path | None,
        Option(
            "--sort-into",
            metavar="DIRECTORY",
            description="Copy each query into a subdirectory named for its predicted class.",
        ),
    ] = None,
    device: options.DeviceOption = "auto",
    cluster_address: options.ClusterAddressOption = None,
    worker_count: options.WorkersOption = None,
    as_json: options.JsonOption = False,
    as_csv: Annotated[bool, Option("--csv", description="Print CSV.")] = False,
) -> None:
    """Classify images, or predict the target of a table's rows."""
    with block_optional_imports():  # a garbage collection would add 20 ms
        from pipeline import prediction
        from reptile.data.tabular.reader import TABLE_SUFFIXES

    output_format = OutputFormat.from_flags(as_json=as_json, as_csv=as_csv)
    classifier_options = _ClassifierOptions(
        model=model,
        kind=kind,
        adapt=adapt,
        path_column=path_column,
        label_column=label_column,
        device=device,
        cluster_address=cluster_address,
        worker_count=worker_count,
    )
    if any(Path(path).suffix.lower() in TABLE_SUFFIXES for path in query_paths):
        if len(query_paths) > 1 or not model:
            raise UserError(
                "Regression requires one query table, --support with the support rows, and --model "
                "with a run trained on such a table.\nTo classify images, pass them as QUERY."
            )
        image_flags = classifier_options.get_flag_usage() | {
            "--model": None,
            "--classifier": classifier_path,
            "--sort-into": sort_directory,
            "--top": top_count > 1,
            "--address": cluster_address,
            "--workers": worker_count,
        }
        _reject_flags(image_flags, f"the query table {query_paths[0]}")
        prediction.predict_table(query_paths[0], support, model, device, output_format)
        return
    queries = prediction.find_queries(query_paths, support, sort_directory)
    classifier = classifier_options.fit_or_load(support, classifier_path)
    prediction.classify_images(classifier, queries, top_count, sort_directory, output_format)


def fit_classifier(
    examples: ExamplesArgument,
    *,
    output_path: Annotated[
        str, Option("--output", "-o", metavar="FILE", description="Classifier to write.")
    ],
    model: options.ModelOption = None,
    base_classifier_path: Annotated[
        str | None, Option("--add-to", metavar="FILE", description="Existing classifier to extend.")
    ] = None,
    kind: options.KindOption = None,
    adapt: options.AdaptOption = True,
    path_column: options.PathColumnOption = None,
    label_column: options.LabelColumnOption = None,
    device: options.DeviceOption = "auto",
    force: options.ForceOption = False,
    as_json: options.JsonOption = False,
) -> None:
    """Fit a classifier and save it."""
    from reptile.system.files import resolve_path
    from reptile.system.overwrite_guard import reserve_output_path

    # --add-to is not a protected input: the output contains all of it, so it may replace it.
    inputs = [path for path in (examples, model) if path]
    # The lock spans the read of --add-to and the write, so no concurrent update is lost.
    with reserve_output_path(
        resolve_path(output_path), "classifier", overwrite=force, inputs=inputs
    ):
        if base_classifier_path:
            _reject_flags({"--model": model}, "--add-to")
            classifier = _load_classifier(base_classifier_path)
            classifier.set_params(kind=kind, adapt=adapt, device=device)
        else:
            classifier = reptile.Classifier(model, kind=kind, adapt=adapt, device=device)
        classifier.fit_folder(
            examples,
            add=bool(base_classifier_path),
            path_column=path_column,
            label_column=label_column,
        )
        classifier.save(output_path)
    summary = classifier.state.describe() | {"path": output_path}
    counts = f"{len(summary['classes']):,} classes from {summary['examples']:,} examples"
    fine_tuning = "fine-tuned" if summary["adapted"] else "not fine-tuned"
    print_result(summary, f"Wrote {output_path}: {counts}, {fine_tuning}.", as_json=as_json)


def check_dataset(
    examples: ExamplesArgument,
    *,
    test_set: Annotated[
        str | None,
        Option(
            "--on",
            metavar="PATH",
            description="Labeled test set to score instead of cross-validating.",
        ),
    ] = None,
    model: options.ModelOption = None,
    report_path: Annotated[
        Path | None, Option("--report", description="Also write an HTML report to this file.")
    ] = None,
    kind: options.KindOption = None,
    adapt: options.AdaptOption = True,
    path_column: options.PathColumnOption = None,
    label_column: options.LabelColumnOption = None,
    device: options.DeviceOption = "auto",
    force: options.ForceOption = False,
    as_json: options.JsonOption = False,
) -> None:
    """Cross-validate a labeled dataset and list suspected label errors."""
    from reptile.data.sources.registry import get_source_name, parse_source_path
    from reptile.reporting.check_report import format_check_summary, render_check_report
    from reptile.system.files import write_file
    from reptile.system.overwrite_guard import reserve_output_path

    with ExitStack() as stack:
        if report_path:
            stack.enter_context(reserve_output_path(report_path, "report", overwrite=force))
        result = reptile.check(
            examples,
            on=test_set,
            model=model,
            kind=kind,
            adapt=adapt,
            path_column=path_column,
            label_column=label_column,
            device=device,
        )
        if report_path:
            source_name = get_source_name(parse_source_path(examples))
            write_file(report_path, render_check_report(result, source_name))
    print_result(result.to_dict(), escape_lines(format_check_summary(result)), as_json=as_json)


def export_classifier(
    *,
    output_path: Annotated[
        Path,
        Option("--output", "-o", description="NAME.keras, NAME.tflite, or NAME for a SavedModel."),
    ],
    support: options.SupportOption = None,
    classifier_path: options.ClassifierOption = None,
    model: options.ModelOption = None,
    kind: options.KindOption = None,
    adapt: options.AdaptOption = True,
    path_column: options.PathColumnOption = None,
    label_column: options.LabelColumnOption = None,
    force: options.ForceOption = False,
    as_json: options.JsonOption = False,
) -> None:
    """Export a classifier as a Keras, LiteRT or SavedModel model."""
    from reptile.inference.export import get_export_kind
    from reptile.system.overwrite_guard import reserve_output_path

    inputs = [path for path in (support, classifier_path, model) if path]
    output_kind = get_export_kind(output_path)
    classifier_options = _ClassifierOptions(
        model=model, kind=kind, adapt=adapt, path_column=path_column, label_column=label_column
    )
    with reserve_output_path(output_path, output_kind, overwrite=force, inputs=inputs):
        classifier = classifier_options.fit_or_load(support, classifier_path)
        paths = [str(path) for path in classifier.export(output_path, force=force)]
    summary = {"paths": paths, "classes": classifier.classes_.tolist()}
    print_result(summary, f"Wrote {' and '.join(paths)}.", as_json=as_json)


def run_demo(
    *,
    model: options.ModelOption = None,
    kind: options.KindOption = None,
    adapt: options.AdaptOption = True,
    port: Annotated[
        int, Option("--port", ge=0, le=65535, description="Loopback port; 0 selects a free one.")
    ] = 8765,
) -> None:
    """Serve a local web page that classifies drawings and photos."""
    from pipeline.demo.app import serve_demo

    serve_demo(reptile.Classifier(model, kind=kind, adapt=adapt), port)


def _load_classifier(path: str) -> Classifier:
    classifier = reptile.Classifier.load(path)
    if not hasattr(classifier, "classes_"):
        raise UserError(f"{path} is a model, not a classifier. Create one with `reptile fit`.")
    return classifier


def _reject_flags(flag_usage: dict[str, object], conflicting_input: str) -> None:
    flags = ", ".join(flag for flag, is_used in flag_usage.items() if is_used)
    if flags:
        raise UserError(f"{flags} cannot be used with {conflicting_input}.")
