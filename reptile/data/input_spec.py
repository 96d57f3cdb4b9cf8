"""The description of a network's input, which stores and models record.

`Store.data_sha256` hashes the JSON of `InputSpec.to_dict()`, so the keys and their order are part
of the file format.
"""

from collections.abc import Mapping
from typing import Any, Literal, Self

from reptile.config import FrozenModel

InputKind = Literal["ink", "photo", "features"]
ColumnKind = Literal["number", "date", "text"]


class ColumnSpec(FrozenModel):
    """The encoding of one table column as network inputs.

    Attributes:
        name: The column's name in the training table.
        kind: The type of its cells.
        mean: Training mean of a number or date column.
        scale: Training standard deviation of a number or date column.
        has_missing_values: Whether a second input indicates an empty cell.
        categories: The values of a text column that have a one-hot input.
    """

    name: str
    kind: ColumnKind = "number"
    mean: float = 0.0
    scale: float = 1.0
    has_missing_values: bool = False
    categories: tuple[str, ...] = ()

    @property
    def width(self) -> int:
        """The number of network inputs that encode this column."""
        if self.kind == "text":
            return len(self.categories)
        return 2 if self.has_missing_values else 1

    def to_dict(self) -> dict[str, Any]:
        """Return the entry for a file header."""
        return {
            "name": self.name,
            "kind": self.kind,
            "centre": self.mean,
            "scale": self.scale,
            "has_gaps": self.has_missing_values,
            "categories": self.categories,
        }

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Self:
        """Restore a column from the result of `to_dict`."""
        return cls(
            name=saved["name"],
            kind=saved["kind"],
            mean=saved["centre"],
            scale=saved["scale"],
            has_missing_values=saved["has_gaps"],
            categories=saved["categories"],
        )


class TableSchema(FrozenModel):
    """The table columns that a regression model uses, fitted on its training tasks.

    Attributes:
        task: Name of the task ID column.
        target: The column to predict.
        order: Name of the time column, if support rows must precede query rows.
        features: The input columns, in input order.
    """

    task: str
    target: ColumnSpec
    order: str | None = None
    features: tuple[ColumnSpec, ...]

    def to_dict(self) -> dict[str, Any]:
        """Return the entry for a file header, without `order` if it is None."""
        return _omit_none(
            {
                "task": self.task,
                "target": self.target.to_dict(),
                "order": self.order,
                "features": tuple(column.to_dict() for column in self.features),
            }
        )

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Self:
        """Restore a schema from the result of `to_dict`."""
        return cls(
            task=saved["task"],
            target=ColumnSpec.from_dict(saved["target"]),
            order=saved.get("order"),
            features=tuple(ColumnSpec.from_dict(column) for column in saved["features"]),
        )


class InputSpec(FrozenModel):
    """The kind and shape of a network's input. `create_preprocessor` gives its behavior.

    Attributes:
        kind: "ink" for drawings, "photo" for photographs, "features" for vectors.
        shape: (size, size, channels) for pixels, (tokens, width) for the encoder, or (features,).
        crop: Whether a drawing is cropped to its strokes.
        encoder: The pretrained encoder whose frozen blocks convert pixels to tokens, if any.
        table: The columns that the features encode, for regression.
    """

    kind: InputKind
    shape: tuple[int, ...]
    crop: bool = False
    encoder: Literal["dinov2-small"] | None = None
    table: TableSchema | None = None

    @property
    def dtype(self) -> str:
        """The name of the inputs' NumPy dtype."""
        if self.encoder:
            return "float16"
        return "float32" if self.kind == "features" else "uint8"

    def __str__(self) -> str:
        if self.encoder:
            return f"{self.encoder} photo"
        if self.table:
            return f"{len(self.table.features)}-feature table"
        return f"{'×'.join(map(str, self.shape))} {self.kind}"

    def to_dict(self) -> dict[str, Any]:
        """Return the entry for a file header, without the fields that are None."""
        return _omit_none(
            {
                "kind": self.kind,
                "shape": self.shape,
                "crop": self.crop,
                "encoder": self.encoder,
                "table": self.table.to_dict() if self.table else None,
            }
        )

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Self:
        """Restore an input specification from the result of `to_dict`."""
        table = saved.get("table")
        return cls(
            kind=saved["kind"],
            shape=saved["shape"],
            crop=saved["crop"],
            encoder=saved.get("encoder"),
            table=TableSchema.from_dict(table) if table else None,
        )


def _omit_none(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}
