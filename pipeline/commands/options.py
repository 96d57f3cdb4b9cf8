"""Options that several commands share."""

from typing import Annotated

from typer import Option

SOURCE_CHOICES = (
    "omniglot, scribbles, sines, tfds:NAME, a directory, zip, table, "
    ".npz file, or s3:// or gs:// prefix"
)
LABELED_IMAGES = "A directory, zip or URI with one directory per class, or a manifest of labels."

JsonOption = Annotated[bool, Option("--json", description="Print one JSON document.")]
ForceOption = Annotated[bool, Option("--force", description="Overwrite an existing output.")]

# Devices and clusters
DeviceOption = Annotated[
    str,
    Option(
        "--device",
        metavar="[auto|cpu|gpu]",
        description="Device that runs the network. auto selects a GPU if one is usable.",
    ),
]
ClusterAddressOption = Annotated[
    str | None,
    Option("--address", metavar="ADDRESS", description="Ray cluster to join: HOST:PORT or auto."),
]
WorkersOption = Annotated[
    int | None,
    Option(
        "--workers",
        description="Number of Ray workers with --address, else of local processes. "
        "Default: the cluster's GPU count, or the CPU count.",
    ),
]

# Classifiers
SupportOption = Annotated[
    str | None, Option("--support", metavar="PATH", description=f"Support set. {LABELED_IMAGES}")
]
ClassifierOption = Annotated[
    str | None, Option("--classifier", metavar="FILE", description="Classifier saved by fit.")
]
ModelOption = Annotated[
    str | None,
    Option(
        "--model",
        metavar="PATH",
        description="Model file or run directory. Default: the built-in model for the input type.",
    ),
]
AdaptOption = Annotated[
    bool,
    Option(
        "--adapt/--no-adapt",
        description="Fine-tune on the support set, if that improves held-out predictions.",
    ),
]
KindOption = Annotated[
    str | None,
    Option(
        "--kind",
        metavar="[ink|photo]",
        description="Input type: drawings (ink) or photos. Default: auto-detected.",
    ),
]

# Manifests
PathColumnOption = Annotated[
    str | None,
    Option(
        "--path-column",
        metavar="COLUMN",
        description="Manifest column containing the image paths. Default: auto-detected.",
    ),
]
LabelColumnOption = Annotated[
    str | None,
    Option(
        "--label-column",
        metavar="COLUMN",
        description="Manifest column containing the labels. Default: auto-detected.",
    ),
]

# Stores
SizeOption = Annotated[
    int | None,
    Option("--size", description="Image size in pixels. Default: 28 for drawings, 32 for photos."),
]
ColorOption = Annotated[
    bool | None,
    Option("--color/--grey", description="Store RGB or grayscale images. Default: auto-detected."),
]
SplitOption = Annotated[
    str | None,
    Option(
        "--split",
        metavar="TRAIN/VAL/TEST",
        description="Split the classes at random, by counts or fractions.",
    ),
]
ClassScopeOption = Annotated[
    str | None,
    Option(
        "--classes",
        metavar="[shared|separate]",
        description="Whether a label denotes the same class in all of the source's splits.",
    ),
]

# Regression tables
TaskOption = Annotated[
    str | None, Option("--task", metavar="COLUMN", description="Column containing the task ID.")
]
TargetOption = Annotated[
    str | None, Option("--target", metavar="COLUMN", description="Numeric column to predict.")
]
OrderOption = Annotated[
    str | None,
    Option(
        "--order", metavar="COLUMN", description="Time column: support rows precede query rows."
    ),
]
IgnoreOption = Annotated[
    list[str] | None,
    Option(
        "--ignore",
        metavar="COLUMN",
        description="Exclude this column from the features. May be repeated.",
    ),
]
