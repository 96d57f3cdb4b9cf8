"""`build` and `inspect`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import reptile
from pipeline.commands import options
from pipeline.output import format_outline, print_result


def build_store(
    source: Annotated[str, Argument(metavar="SOURCE", description=f"{options.SOURCE_CHOICES}.")],
    *,
    output_path: Annotated[
        str, Option("--output", "-o", metavar="FILE", description="Store to write.")
    ],
    size: options.SizeOption = None,
    color: options.ColorOption = None,
    kind: options.KindOption = None,
    crop: Annotated[
        bool, Option("--crop/--no-crop", description="Center and scale drawings to fill the image.")
    ] = True,
    encoder: Annotated[
        bool | None,
        Option(
            "--encoder/--no-encoder",
            description="Also store photos as the pretrained encoder's tokens. "
            "Default: enabled unless --size is set.",
        ),
    ] = None,
    split: options.SplitOption = None,
    class_scope: options.ClassScopeOption = None,
    path_column: options.PathColumnOption = None,
    label_column: options.LabelColumnOption = None,
    task_column: options.TaskOption = None,
    target_column: options.TargetOption = None,
    order_column: options.OrderOption = None,
    ignored_columns: options.IgnoreOption = None,
    device: options.DeviceOption = "auto",
    cluster_address: options.ClusterAddressOption = None,
    worker_count: options.WorkersOption = None,
    force: options.ForceOption = False,
    as_json: options.JsonOption = False,
) -> None:
    """Convert images, arrays or a table to an HDF5 store."""
    store = reptile.build(
        source,
        output_path,
        force=force,
        device=device,
        address=cluster_address,
        workers=worker_count,
        size=size,
        color=color,
        kind=kind,
        crop=crop,
        encoder=encoder,
        split=split,
        classes=class_scope,
        path_column=path_column,
        label_column=label_column,
        task=task_column,
        target=target_column,
        order=order_column,
        ignore=ignored_columns or (),
    )
    summary = store.describe() | {"path": output_path}
    print_result(summary, f"Wrote {output_path} from {store}.", as_json=as_json)


def inspect_file(
    path: Annotated[
        str, Argument(metavar="PATH", description="Store, model, classifier or run directory.")
    ],
    *,
    sheet_path: Annotated[
        Path | None,
        Option("--sheet", description="Also write a store's contact sheet to this PNG file."),
    ] = None,
    force: options.ForceOption = False,
    as_json: options.JsonOption = False,
) -> None:
    """Verify and describe a store, model or classifier."""
    from reptile.reporting.inspection import describe_file, write_contact_sheet

    summary = describe_file(path)
    if sheet_path:
        write_contact_sheet(path, sheet_path, force=force)
    print_result(summary, "\n".join(format_outline(summary)), as_json=as_json)
