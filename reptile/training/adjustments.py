"""The rules that adjust a recipe to its data. Each returns a list of `Adjustment`s."""

import logging
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from reptile.config import DataConfig, Recipe
from reptile.data.class_index import ClassIndex
from reptile.data.input_spec import InputSpec, TableSchema
from reptile.data.preprocessors import create_preprocessor
from reptile.data.store import Store
from reptile.data.tabular.frame import normalize_column_name
from reptile.errors import UserError, format_list

logger = logging.getLogger(__name__)

MIN_PROTOTYPICAL_SHOTS = 2  # an example is compared with the mean of the others in its class
_COLUMN_OPTIONS = ("task", "target", "order")


@dataclass(frozen=True)
class _SmallDatasetLimits:
    """Shortens a run that would memorize its training set."""

    max_examples: int = 2000  # a smaller training set counts as small
    inner_steps_per_example: int = 4
    min_meta_steps: int = 50


@dataclass(frozen=True)
class _EvaluationBudget:
    """Limits evaluation where each episode fine-tunes. Costs are in examples trained on."""

    training_to_evaluation_ratio: int = 4
    max_shots: int = 5  # of the standard episodes
    forward_passes_per_update: int = 3  # a training step costs as much as this many
    min_episodes: int = 20
    episodes_per_validation: int = 100


_SMALL_DATASET = _SmallDatasetLimits()
_EVALUATION_BUDGET = _EvaluationBudget()


class OnConflict(Enum):
    """What an adjustment does if the user set its key to another value."""

    SKIP = auto()
    RAISE = auto()
    OVERRIDE = auto()


@dataclass(frozen=True)
class Adjustment:
    """A change to one setting.

    Attributes:
        key: The setting's dotted key.
        value: Its new value.
        reason: A clause for messages, such as "there are 10 training classes". If it is None,
            the change is not logged.
        on_conflict: What to do if the user set `key` to another value.
    """

    key: str
    value: Any
    reason: str | None
    on_conflict: OnConflict = OnConflict.SKIP


def apply_adjustments(
    recipe: Recipe, adjustments: Iterable[Adjustment], user_keys: Collection[str]
) -> Recipe:
    """Apply adjustments, and log those that change a value, one line for each reason.

    Args:
        recipe: The recipe to adjust.
        adjustments: The changes.
        user_keys: The dotted keys that the user set.

    Returns:
        The adjusted recipe, not yet validated.

    Raises:
        UserError: If the user set a key that an `OnConflict.RAISE` adjustment would change.
    """
    settings = recipe.flatten()
    changes = {}
    assignments_by_reason: dict[str, list[str]] = {}
    for adjustment in adjustments:
        key = adjustment.key
        is_conflict = key in user_keys
        if settings[key] == adjustment.value:
            continue
        if is_conflict and adjustment.on_conflict is OnConflict.SKIP:
            continue
        if is_conflict and adjustment.on_conflict is OnConflict.RAISE:
            raise UserError(
                f"{key} = {settings[key]} cannot be used: {adjustment.reason}, which fixes "
                f"{key} = {adjustment.value}. Omit that setting."
            )
        changes[key] = adjustment.value
        if adjustment.reason:
            assignment = f"{key} = {adjustment.value}"
            assignments_by_reason.setdefault(adjustment.reason, []).append(assignment)
    for reason, assignments in assignments_by_reason.items():
        logger.info("Using %s, because %s.", format_list(assignments), reason)
    return replace_settings(recipe, changes)


def replace_settings(recipe: Recipe, settings: Mapping[str, Any]) -> Recipe:
    """Return `recipe` with the `section.name` keys of `settings` replaced, without validation."""
    for key, value in settings.items():
        section_name, field_name = key.split(".")
        section = getattr(recipe, section_name).model_copy(update={field_name: value})
        recipe = recipe.model_copy(update={section_name: section})
    return recipe


def disable_unsupported_settings(recipe: Recipe, input_spec: InputSpec) -> list[Adjustment]:
    """Turn off the settings that do not apply to inputs of `input_spec`."""
    preprocessor = create_preprocessor(input_spec)
    on_conflict = OnConflict.RAISE if preprocessor.rejects_unsupported_settings else OnConflict.SKIP
    return [
        Adjustment(key, value, f"the input type is {input_spec}", on_conflict)
        for key, value in preprocessor.get_unsupported_settings(recipe).items()
    ]


def match_data_settings(recipe: Recipe, store: Store) -> list[Adjustment]:
    """Record how `store` was really built, which an existing store or model may have fixed."""
    _validate_table_columns(recipe.data, store.preprocessing.table)
    built_settings = create_preprocessor(store.preprocessing).get_data_settings()
    adjustments = []
    for name, value in {"split": store.requested_split, **built_settings}.items():
        # None asked for inference, and a column may differ in spelling only: neither conflicts.
        if getattr(recipe.data, name) is None or name in _COLUMN_OPTIONS:
            adjustments.append(Adjustment(f"data.{name}", value, None, OnConflict.OVERRIDE))
        else:
            reason = "the store or the --init model is already built"
            adjustments.append(Adjustment(f"data.{name}", value, reason, OnConflict.RAISE))
    return adjustments


def limit_shots(recipe: Recipe, class_index: ClassIndex) -> list[Adjustment]:
    """Use the fewest shots if most training classes have fewer examples than `task.shots`."""
    eligible_count = (class_index.sizes >= recipe.task.shots).sum()
    if recipe.network.has_output_layer or eligible_count >= len(class_index) / 2:
        return []
    reason = f"most classes have fewer than {recipe.task.shots} examples"
    return [Adjustment("task.shots", MIN_PROTOTYPICAL_SHOTS, reason)]


def limit_ways(recipe: Recipe, class_index: ClassIndex) -> list[Adjustment]:
    """Reduce `task.ways` to the number of eligible classes, unless an output layer fixes it."""
    eligible_count = int((class_index.sizes >= recipe.task.shots).sum())
    if recipe.network.has_output_layer or eligible_count >= recipe.task.ways:
        return []
    reason = f"{eligible_count} training classes allow at most {eligible_count}-way tasks"
    return [Adjustment("task.ways", eligible_count, reason)] if eligible_count >= 2 else []


def limit_meta_steps(recipe: Recipe, class_index: ClassIndex) -> list[Adjustment]:
    """Shorten the run on a small training set. The paper's linear-head recipes are exempt."""
    example_count = int(class_index.sizes[class_index.sizes >= recipe.task.shots].sum())
    if recipe.network.has_output_layer or example_count >= _SMALL_DATASET.max_examples:
        return []
    total_inner_steps = _SMALL_DATASET.inner_steps_per_example * example_count
    inner_steps_per_meta_step = recipe.meta.batch_size * recipe.inner.steps
    max_steps = max(_SMALL_DATASET.min_meta_steps, total_inner_steps // inner_steps_per_meta_step)
    reason = f"there are only {example_count:,} training examples"
    return [Adjustment("meta.steps", min(recipe.meta.steps, max_steps), reason)]


def limit_evaluation_cost(recipe: Recipe) -> list[Adjustment]:
    """Keep a short run from spending longer on fine-tuning test episodes than on training."""
    config = recipe.evaluation
    if not config.inner_steps:
        return []
    budget = _EVALUATION_BUDGET
    task_count = recipe.meta.steps * recipe.meta.batch_size
    training_cost = task_count * recipe.inner.steps * recipe.inner.batch_size
    # With batch statistics, each class's query makes a forward pass beside the whole support set.
    query_cost = budget.max_shots * recipe.task.ways**2 // budget.forward_passes_per_update
    episode_cost = config.inner_steps * config.batch_size + query_cost
    affordable_count = training_cost // (budget.training_to_evaluation_ratio * episode_cost)
    max_episodes = max(budget.min_episodes, affordable_count)
    max_validations = max(1, max_episodes // budget.episodes_per_validation)
    reason = "the run is short"
    return [
        Adjustment("evaluation.episodes", min(config.episodes, max_episodes), reason),
        Adjustment("evaluation.validations", min(config.validations, max_validations), reason),
    ]


def _validate_table_columns(config: DataConfig, schema: TableSchema | None) -> None:
    """Check that the requested columns are those that the store was built with."""
    if schema is None:
        if config.target or config.task:
            raise UserError("The store holds classes, not a table. Omit --task and --target.")
        return
    requested_columns = (config.task, config.target, config.order)
    built_columns = (schema.task, schema.target.name, schema.order or "")
    columns = zip(_COLUMN_OPTIONS, requested_columns, built_columns, strict=True)
    mismatched_options = [
        option
        for option, requested, built in columns
        if requested and normalize_column_name(requested) != normalize_column_name(built)
    ]
    feature_names = {normalize_column_name(column.name) for column in schema.features}
    if not feature_names.isdisjoint(map(normalize_column_name, config.ignore)):
        mismatched_options.append("ignore")
    if mismatched_options:
        raise UserError(
            f"The store or the --init model was built with another --{mismatched_options[0]}. "
            "Omit that option, or train from the table without --init."
        )
