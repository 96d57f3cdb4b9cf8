"""Recipe resolution: choose the base recipe, adjust it to the data, and validate it once.

A setting that the user chose is kept or rejected, never changed.
"""

import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from reptile.config import (
    REGRESSION_BACKBONES,
    DataConfig,
    Recipe,
    collect_user_overrides,
    flatten_settings,
    read_recipe_settings,
)
from reptile.data.class_index import ClassIndex
from reptile.data.input_spec import InputSpec
from reptile.data.preprocessors import (
    DrawingPreprocessor,
    EncoderPreprocessor,
    FeaturePreprocessor,
    PhotoPreprocessor,
    TablePreprocessor,
    create_preprocessor,
)
from reptile.data.store import Store
from reptile.errors import UserError, format_list
from reptile.training import adjustments
from reptile.training.adjustments import MIN_PROTOTYPICAL_SHOTS, Adjustment

logger = logging.getLogger(__name__)

type AdjustmentRule = Callable[[Recipe], list[Adjustment]]

_PREPROCESSOR_CLASSES = (
    DrawingPreprocessor,
    PhotoPreprocessor,
    EncoderPreprocessor,
    FeaturePreprocessor,
    TablePreprocessor,
)
# The network and augmentation settings that the pretrained encoder supports.
_ENCODER_KEYS = {"network.scale", "network.precision", "network.head", "augment.token_drop"}
# A built-in recipe's values for these keys may be adjusted to the input type, so they cannot be
# checked against other settings until then: the first pair by `Recipe`, the second by the head.
_DEFERRED_RECIPE_KEYS = ("network.stem", "augment.mirrored_classes")
_DEFERRED_HEAD_KEYS = ("network.backbone", "evaluation.views")


@dataclass(frozen=True)
class RecipeRequest:
    """The recipe and overrides that the user asked for, before the data is known.

    Attributes:
        recipe: A built-in recipe, a TOML file, or None for the input type's default.
        overrides: Settings that replace the recipe's, by dotted key.
    """

    recipe: str | Path | None
    overrides: Mapping[str, Any]

    @cached_property
    def user_overrides(self) -> dict[str, Any]:
        """The settings from `overrides` and from the user's own recipe file."""
        return collect_user_overrides(self.recipe, self.overrides)

    def get_recipe_name(self, input_spec: InputSpec) -> str | Path:
        """Return the requested recipe, or else the default for `input_spec`."""
        return self.recipe or create_preprocessor(input_spec).default_recipe

    def resolve_data_config(self) -> DataConfig:
        """Return the settings to build the store with. No default recipe changes them.

        Raises:
            UserError: If a data setting is invalid, or asks for the encoder in a run from scratch.
        """
        settings = self._read_settings(self.recipe)
        data_settings = {key: value for key, value in settings.items() if key.startswith("data.")}
        config = Recipe.from_dict(data_settings).data
        if settings.get("network.backbone") == "encoder":
            return config.model_copy(update={"encoder": True, "kind": "photo"})
        if not self._trains_from_scratch():
            return config
        if self.user_overrides.get("data.encoder"):
            raise UserError(
                "data.encoder = true selects the pretrained encoder, but the recipe or the network "
                "and augment settings train from scratch. Omit one or the other."
            )
        return config.model_copy(update={"encoder": False})

    def reject_invalid_settings(self, *, is_table: bool | None) -> None:
        """Fail before any data is built, on an error that no choice of default recipe avoids.

        Args:
            is_table: Whether the data is a regression table rather than examples of classes,
                or None if that is not yet known.

        Raises:
            UserError: If a key is unknown, a value is invalid, or settings contradict each other.
        """
        default_names = [
            preprocessor.default_recipe
            for preprocessor in _PREPROCESSOR_CLASSES
            if is_table in (None, preprocessor.is_table)
        ]
        names = [self.recipe] if self.recipe else default_names
        errors_by_recipe = [self._list_certain_errors(name) for name in names]
        for message in errors_by_recipe[0]:
            if all(message in errors for errors in errors_by_recipe):
                raise UserError(message)

    def resolve(self, input_spec: InputSpec, rules: Iterable[AdjustmentRule]) -> Recipe:
        """Resolve the recipe for one type of input.

        Args:
            input_spec: The network's inputs.
            rules: Further adjustments. Each rule sees the result of those before it.

        Returns:
            The validated recipe.

        Raises:
            UserError: If the settings are invalid, or do not suit the data.
        """
        recipe = self._load_unadjusted(self.get_recipe_name(input_spec))
        _validate_problem_type(recipe, input_spec)
        input_rule: AdjustmentRule = partial(
            adjustments.disable_unsupported_settings, input_spec=input_spec
        )
        for rule in (input_rule, *rules):
            recipe = adjustments.apply_adjustments(recipe, rule(recipe), self.user_overrides)
        recipe = Recipe.from_dict(recipe.flatten())
        if conflicts := _find_head_conflicts(recipe):
            raise UserError(next(iter(conflicts.values())))
        return recipe

    def resolve_for_store(self, store: Store) -> Recipe:
        """Resolve the recipe of a training run.

        Args:
            store: The run's data.

        Returns:
            The validated recipe, with tasks and a run length that suit the train split.

        Raises:
            UserError: If the settings are invalid, or do not suit the data.
        """
        rules: list[AdjustmentRule] = [partial(adjustments.match_data_settings, store=store)]
        if store.targets is not None:  # regression tasks are sampled at whatever size they have
            return self.resolve(store.preprocessing, rules)
        class_index = store.get_class_index("train")
        rules += [
            partial(adjustments.limit_shots, class_index=class_index),
            partial(adjustments.limit_ways, class_index=class_index),
            partial(adjustments.limit_meta_steps, class_index=class_index),
            adjustments.limit_evaluation_cost,
        ]
        recipe = self.resolve(store.preprocessing, rules)
        _validate_training_classes(recipe, class_index)
        return recipe

    def _read_settings(self, name: str | Path | None) -> dict[str, Any]:
        return (read_recipe_settings(name) if name else {}) | flatten_settings(self.overrides)

    def _trains_from_scratch(self) -> bool:
        """Naming a recipe, or a setting that the encoder lacks, opts out of the encoder."""
        keys = {key for key in self.user_overrides if key.startswith(("network.", "augment."))}
        return bool(self.recipe or keys - _ENCODER_KEYS)

    def _load_unadjusted(self, name: str | Path) -> Recipe:
        settings = self._read_settings(name)
        deferred_settings = {
            key: settings.pop(key)
            for key in _DEFERRED_RECIPE_KEYS
            if key in settings and key not in self.user_overrides
        }
        return adjustments.replace_settings(Recipe.from_dict(settings), deferred_settings)

    def _list_certain_errors(self, name: str | Path) -> list[str]:
        """List the errors in recipe `name` and the overrides that no adjustment can remove."""
        try:
            recipe = self._load_unadjusted(name)
        except UserError as error:
            return [str(error)]
        return [
            message
            for key, message in _find_head_conflicts(recipe).items()
            if key in self.user_overrides or key not in _DEFERRED_HEAD_KEYS
        ]


def _find_head_conflicts(recipe: Recipe) -> dict[str, str]:
    """Return an error message, by dotted key, for each setting that the head cannot work with."""
    network = recipe.network
    inner_steps = recipe.evaluation.inner_steps
    requirements = {}
    if network.objective == "prototypical":
        if recipe.task.shots < MIN_PROTOTYPICAL_SHOTS:
            requirements["task.shots"] = f"of at least {MIN_PROTOTYPICAL_SHOTS}"
        if network.uses_batch_statistics:
            requirements["network.backbone"] = 'with running statistics, or head = "linear"'
    if network.objective == "cross_entropy" and recipe.evaluation.views != 1:
        requirements["evaluation.views"] = "= 1"
    if network.is_regression and network.backbone not in REGRESSION_BACKBONES:
        requirements["network.backbone"] = '= "gated" or "plain"'
    if network.objective in ("cross_entropy", "squared_error") and not inner_steps:
        requirements["evaluation.inner_steps"] = "above 0"
    if network.objective == "gaussian_process" and inner_steps:
        requirements["evaluation.inner_steps"] = "= 0"
    settings = recipe.flatten()
    # The ridge head trains as the prototype head does, so they share their messages.
    head = "prototype" if network.objective == "prototypical" else network.head
    return {
        key: f"Invalid settings: the {head} head needs {key} {requirement}; got {settings[key]!r}."
        for key, requirement in requirements.items()
    }


def _validate_problem_type(recipe: Recipe, input_spec: InputSpec) -> None:
    head = recipe.network.head
    if input_spec.table and not recipe.network.is_regression:
        raise UserError(
            f"network.head = {head!r} predicts classes, but the data is a regression table. "
            "Use --recipe table, or no recipe."
        )
    if recipe.network.is_regression and not input_spec.table:
        raise UserError(
            f"network.head = {head!r} predicts a number from a table, and has no classes. "
            "Pass a table with --task and --target, or use another recipe."
        )


def _validate_training_classes(recipe: Recipe, class_index: ClassIndex) -> None:
    """Check that enough classes have `task.shots` examples, and warn about the others."""
    shots = recipe.task.shots
    is_small = class_index.sizes < shots
    eligible_count = int((~is_small).sum())
    if eligible_count < recipe.task.ways:
        required_count = recipe.task.ways if eligible_count > 1 else 2
        raise UserError(
            f"Training needs {required_count} classes of {shots} examples, but {eligible_count} "
            f"of the {len(class_index)} training classes have that many. "
            "Add data, change --split, or lower task.ways or task.shots with --set."
        )
    if is_small.any():
        names = format_list(class_index.names[is_small].tolist())
        logger.warning("Skipping training classes with fewer than %d examples: %s.", shots, names)
