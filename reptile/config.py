"""Frozen, validated configuration, and the TOML recipes that specify it."""

import tomllib
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import tomli_w
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from reptile.errors import UserError

RECIPE_DIRECTORY = Path(__file__).with_name("recipes")

# The recipe key that each option of `train` sets.
OPTION_KEYS = {
    "workers": "cluster.workers",
    "steps": "meta.steps",
    "seed": "seed",
    "size": "data.size",
    "color": "data.color",
    "kind": "data.kind",
    "split": "data.split",
    "classes": "data.classes",
    "path_column": "data.path_column",
    "label_column": "data.label_column",
    "task": "data.task",
    "target": "data.target",
    "order": "data.order",
    "ignore": "data.ignore",
}

InputKind = Literal["ink", "photo", "features"]
Backbone = Literal["resnet", "paper", "tutorial", "mlp", "gated", "plain", "encoder", "custom"]
HeadName = Literal["prototype", "ridge", "linear", "process", "value"]
Objective = Literal["prototypical", "cross_entropy", "gaussian_process", "squared_error"]

REGRESSION_BACKBONES = ("gated", "plain", "custom")

_OBJECTIVES: dict[HeadName, Objective] = {
    "prototype": "prototypical",
    "ridge": "prototypical",
    "linear": "cross_entropy",
    "process": "gaussian_process",
    "value": "squared_error",
}


class FrozenModel(BaseModel):
    """An immutable pydantic model that rejects unknown fields and non-finite numbers."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


# The field names below are recipe keys, which users write and model files store.
# docs/recipes.md describes each one.


class DataConfig(FrozenModel):
    """How a source is built into a store. A field that is None is inferred from the data."""

    kind: Literal["ink", "photo"] | None = None
    size: Annotated[int, Field(ge=8, le=512)] | None = None
    color: bool | None = None
    crop: bool = True
    encoder: bool | None = None  # whether photos are also stored as the encoder's tokens
    split: str | None = None
    classes: Literal["shared", "separate"] | None = None  # across the source's own splits
    # Columns of a table to regress on.
    task: str | None = None
    target: str | None = None
    order: str | None = None
    ignore: tuple[str, ...] = ()
    # Columns of a label manifest.
    path_column: str | None = None
    label_column: str | None = None


class NetworkConfig(FrozenModel):
    """The backbone and the head."""

    backbone: Backbone = "resnet"
    widths: Annotated[tuple[PositiveInt, ...], Field(min_length=1)] = (32, 64, 128)
    stem: Literal["strided", "pooled", "fixed"] = "strided"
    depth: NonNegativeInt = 1
    grid: PositiveInt = 5
    head: HeadName = "prototype"
    scale: PositiveFloat = 16.0
    precision: Literal["auto", "float32"] = "auto"
    custom: str | None = None  # a Keras model's architecture, as JSON

    @model_validator(mode="after")
    def _validate_backbone(self) -> Self:
        if (self.backbone == "custom") != (self.custom is not None):
            raise ValueError("pass a custom backbone from Python: reptile.train(backbone=...)")
        if self.backbone == "resnet" and self.stem == "fixed" and len(self.widths) < 2:
            raise ValueError('network.stem = "fixed" needs at least 2 network.widths')
        return self

    @property
    def objective(self) -> Objective:
        """The inner loop's loss, which also determines its batches and any output layer."""
        return _OBJECTIVES[self.head]

    @property
    def is_regression(self) -> bool:
        """Whether the head predicts a number rather than a class."""
        return self.objective in ("gaussian_process", "squared_error")

    @property
    def has_output_layer(self) -> bool:
        """Whether the network ends in a layer of the head's, rather than in an embedding."""
        return self.objective != "prototypical"

    @property
    def uses_batch_statistics(self) -> bool:
        """Whether batch normalization uses the batch's statistics at test time too."""
        return self.backbone == "paper"


class TaskConfig(FrozenModel):
    """The size and composition of a training task."""

    ways: Annotated[int, Field(ge=2)] = 32
    shots: PositiveInt = 2
    grouped: Annotated[float, Field(ge=0, le=1)] = 0.0


class AugmentationConfig(FrozenModel):
    """Random transformations of training classes and examples."""

    rotated_classes: bool = False
    mirrored_classes: bool = False
    flip: bool = False
    shift: NonNegativeFloat = 0.0
    affine: NonNegativeFloat = 0.0
    elastic: NonNegativeFloat = 0.0
    class_warp: NonNegativeFloat = 0.0
    contrast: NonNegativeFloat = 0.0
    brightness: NonNegativeFloat = 0.0
    task_shift: NonNegativeFloat = 0.0
    token_drop: Annotated[float, Field(ge=0, lt=1)] = 0.0

    @property
    def transforms_pixels(self) -> bool:
        """Whether images are warped or color-jittered."""
        return any((self.shift, self.affine, self.elastic, self.contrast, self.brightness))


class InnerLoopConfig(FrozenModel):
    """The optimizer that adapts the network to one task."""

    optimizer: Literal["adam", "sgd"] = "adam"
    rate: PositiveFloat = 0.003
    steps: PositiveInt = 2
    batch_size: PositiveInt = 10


class MetaOptimizerConfig(FrozenModel):
    """The outer optimizer, which applies the mean delta of a batch of tasks."""

    steps: PositiveInt = 1000
    batch_size: PositiveInt = 2
    rate: PositiveFloat = 1.0
    final_rate: NonNegativeFloat = 0.0
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.0
    orthogonal: NonNegativeFloat = 0.0
    first_order_maml: bool = False


class EvaluationConfig(FrozenModel):
    """Test-time adaptation, validation and scoring."""

    queries: PositiveInt = 15
    episodes: Annotated[int, Field(ge=2)] = 2000
    inner_steps: NonNegativeInt = 0
    batch_size: PositiveInt = 5
    views: Literal[1, 2, 4, 8] = 1
    validations: NonNegativeInt = 5
    patience: NonNegativeInt = 0  # early stopping, in validations; 0 keeps the last model
    test: bool = True  # whether a run ends by scoring the test split


class ClusterConfig(FrozenModel):
    """Where the work runs. These settings may change when a run is resumed."""

    workers: PositiveInt | None = None
    device: Literal["auto", "cpu", "gpu"] = "auto"
    workers_per_gpu: PositiveInt = 1
    threads: PositiveInt | None = None
    timeout_seconds: PositiveFloat = 30.0
    checkpoint_seconds: Annotated[float, Field(ge=0, le=30)] = 20.0


class Recipe(FrozenModel):
    """The complete configuration of a training run."""

    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    data: DataConfig = Field(default_factory=DataConfig)
    network: NetworkConfig = Field(default_factory=NetworkConfig)
    task: TaskConfig = Field(default_factory=TaskConfig)
    augment: AugmentationConfig = Field(default_factory=AugmentationConfig)
    inner: InnerLoopConfig = Field(default_factory=InnerLoopConfig)
    meta: MetaOptimizerConfig = Field(default_factory=MetaOptimizerConfig)
    evaluation: EvaluationConfig = Field(default_factory=EvaluationConfig)
    cluster: ClusterConfig = Field(default_factory=ClusterConfig)

    @model_validator(mode="after")
    def _validate_augmentation(self) -> Self:
        if self.augment.flip and self.augment.mirrored_classes:
            raise ValueError("augment.flip contradicts augment.mirrored_classes; set only one")
        return self

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any]) -> Recipe:
        """Create a recipe from nested or dotted `settings`. Missing keys take their defaults."""
        return cls().with_overrides(settings)

    def to_dict(self) -> dict[str, Any]:
        """Return the nested settings that a model file stores: all but `cluster`."""
        return self.model_dump(mode="json", exclude={"cluster"})

    def to_toml(self, *, include_cluster: bool = False) -> str:
        """Return the text of a recipe file, with the `cluster` table if `include_cluster`."""
        excluded = set() if include_cluster else {"cluster"}
        return tomli_w.dumps(self.model_dump(exclude_none=True, exclude=excluded))

    def flatten(self) -> dict[str, Any]:
        """Return every setting under its dotted key."""
        return flatten_settings(self.model_dump())

    def with_overrides(self, overrides: Mapping[str, Any]) -> Recipe:
        """Return a validated copy with some settings replaced.

        Args:
            overrides: New values, under dotted keys or in nested mappings.

        Raises:
            UserError: If a key is unknown, or a value is invalid.
        """
        current = self.flatten()
        nested: dict[str, Any] = {}
        for key, value in (current | flatten_settings(overrides)).items():
            if key not in current:
                raise UserError(f"Unknown setting {key!r}. {_suggest_key(key, list(current))}")
            section, _, name = key.rpartition(".")
            parent = nested.setdefault(section, {}) if section else nested
            parent[name] = value
        try:
            return Recipe.model_validate(nested)
        except ValidationError as error:
            raise UserError(_format_validation_error(error)) from None


def list_builtin_recipes() -> list[str]:
    """Return the names of the recipes that ship with reptile."""
    return sorted(path.stem for path in RECIPE_DIRECTORY.glob("*.toml"))


def load_recipe(name: str | Path | None, overrides: Mapping[str, Any] | None = None) -> Recipe:
    """Load and validate a recipe.

    Args:
        name: A built-in recipe, the path of a TOML file, or None for the defaults.
        overrides: Settings that replace the recipe's, by dotted key.

    Raises:
        UserError: If the recipe cannot be read, or a setting is invalid.
    """
    settings = read_recipe_settings(name) if name else {}
    return Recipe.from_dict(settings | flatten_settings(overrides or {}))


def read_recipe_settings(name: str | Path) -> dict[str, Any]:
    """Read the settings of a recipe and of the recipe that it extends, without validating them.

    Args:
        name: A built-in recipe, or the path of a TOML file.

    Returns:
        The values by dotted key.

    Raises:
        UserError: If the recipe cannot be read, or extends an unknown one.
    """
    settings = _read_recipe_file(name)
    base_name = settings.pop("extends", None)
    if base_name is None:
        return settings
    if base_name not in list_builtin_recipes():
        choices = ", ".join(list_builtin_recipes())
        raise UserError(f"The recipe {name} has extends = {base_name!r}; choose from {choices}.")
    return read_recipe_settings(base_name) | settings


def collect_user_overrides(name: str | Path | None, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Collect the settings that come from the user rather than from a built-in recipe.

    Args:
        name: A built-in recipe, the path of the user's TOML file, or None.
        overrides: The user's other settings.

    Returns:
        The values by dotted key.
    """
    is_user_file = name and str(name) not in list_builtin_recipes()
    file_settings = _read_recipe_file(str(name)) if is_user_file else {}
    file_settings.pop("extends", None)
    return file_settings | flatten_settings(overrides)


def parse_assignment(text: str) -> tuple[str, Any]:
    """Parse `KEY=VALUE` into the key and a TOML value, or else a bare string.

    Raises:
        UserError: If `text` has no equals sign.
    """
    key, separator, value = text.partition("=")
    if not separator:
        raise UserError(f"--set takes KEY=VALUE, such as inner.rate=0.001; got {text!r}.")
    try:
        return key.strip(), tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return key.strip(), value.strip()


def flatten_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values of nested `settings` under dotted keys."""
    return dict(_iterate_leaves(settings, prefix=""))


def _iterate_leaves(settings: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from _iterate_leaves(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _read_recipe_file(name: str | Path) -> dict[str, Any]:
    builtin_names = list_builtin_recipes()
    path = RECIPE_DIRECTORY / f"{name}.toml" if str(name) in builtin_names else Path(name)
    if not path.is_file():
        choices = ", ".join(builtin_names)
        raise UserError(f"Unknown recipe {str(name)!r}. Pass a TOML file or one of: {choices}.")
    try:
        return flatten_settings(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except ValueError as error:
        raise UserError(f"The recipe {path} is not TOML in UTF-8: {error}") from None


def _format_validation_error(error: ValidationError) -> str:
    details = error.errors()[0]
    reason = details["msg"].removeprefix("Value error, ")
    if details["type"] == "value_error":  # raised by a validator above, which names its keys
        return f"Invalid settings: {reason}."
    key = ".".join(map(str, details["loc"]))
    return f"Invalid setting {key} = {details['input']!r}: {reason}."


def _suggest_key(key: str, valid_keys: list[str]) -> str:
    same_suffix = [name for name in valid_keys if name.endswith(f".{key}")]
    matches = same_suffix or get_close_matches(key, valid_keys, n=1)
    return f"Did you mean {' or '.join(matches)}?" if matches else "See docs/recipes.md."
