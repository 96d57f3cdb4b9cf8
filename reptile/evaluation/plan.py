"""Choosing and validating the episodes of an evaluation, before any network runs."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from reptile.backend.runner import Runner
from reptile.config import DataConfig
from reptile.data.fingerprints import compute_fingerprints, find_known_classes
from reptile.data.preprocessors import create_preprocessor
from reptile.data.sources.arrays import to_lazy_inputs
from reptile.data.sources.base import DataSource
from reptile.data.sources.registry import get_source_name
from reptile.data.store import Store
from reptile.data.store_cache import is_hdf5_path, open_or_build_store
from reptile.errors import UserError, format_list, validate_integer
from reptile.evaluation.episode_predictor import EpisodePredictor, Episodes
from reptile.evaluation.evaluator import EpisodeSpec, EvaluationOptions, Evaluator
from reptile.evaluation.registry import create_evaluator, get_evaluator_class
from reptile.evaluation.score import Score
from reptile.modeling.model import Model
from reptile.sampling.episode_set import EpisodeSet
from reptile.sampling.loader import EpisodeLoader
from reptile.system.files import PathLike, resolve_path
from reptile.system.hdf5 import open_hdf5
from reptile.system.progress import report_progress

logger = logging.getLogger(__name__)

type EvaluationData = DataSource | Store | EpisodeSet


@dataclass(frozen=True)
class EvaluationPlan:
    """A model and the episodes to score it on. Creating one validates that they match.

    Attributes:
        model: The model to score.
        episodes: The episodes, with the model's preprocessing.
        options: The options that produced the plan.
        runner: Runs the network.
        evaluator: Adds the learning curve. None for saved episodes and for a baseline model.
        episode_spec: The specification of `episodes`; set together with `evaluator`.
    """

    model: Model
    episodes: Episodes
    options: EvaluationOptions
    runner: Runner
    evaluator: Evaluator | None = None
    episode_spec: EpisodeSpec | None = None

    def __post_init__(self) -> None:
        get_evaluator_class(self.model).validate_episodes(self.model, self.episodes)

    def run_evaluation(self, episodes_path: PathLike | None = None) -> Score:
        """Score the model, after saving the episodes to `episodes_path` if it is given."""
        episodes = self.episodes
        if episodes_path:
            episode_set = episodes if isinstance(episodes, EpisodeSet) else episodes.take()
            episode_set.save(episodes_path)
        with report_progress("Evaluating", len(episodes)) as on_progress:
            score = get_evaluator_class(self.model).score_episodes(
                self._get_episode_predictor(),
                episodes,
                transductive=self.options.transductive,
                on_progress=on_progress,
            )
            if self.evaluator is None:
                return score
            assert isinstance(episodes, EpisodeLoader)
            return self.evaluator.add_learning_curve(self.model, episodes, score)

    def _get_episode_predictor(self) -> EpisodePredictor:
        if self.evaluator is not None:
            return self.evaluator.get_episode_predictor(self.model)
        return EpisodePredictor(self.model, self.runner, self.episodes.inputs)


def plan_evaluation(
    model: Model, data: EvaluationData, options: EvaluationOptions, runner: Runner
) -> EvaluationPlan:
    """Open or build the data, and select the episodes. Runs no network.

    Args:
        model: The model to score.
        data: A store, a source, or saved episodes.
        options: The options of `evaluate`.
        runner: Preprocesses a source, and later runs the network.

    Returns:
        A plan that is ready to run.

    Raises:
        UserError: If an option is invalid, or the data does not match the model or is too small.
    """
    get_evaluator_class(model).validate_options(options)
    if isinstance(data, EpisodeSet) or _is_episodes_file(data):
        if options != EvaluationOptions(transductive=options.transductive):
            raise UserError(
                "Saved episodes are scored as they are. Omit every option that selects data or "
                "samples episodes, such as --ways, --shots, --episodes, --split and --seed."
            )
        return EvaluationPlan(model, _load_episodes(model, data), options, runner)
    episode_count = (
        model.recipe.evaluation.episodes if options.episodes is None else options.episodes
    )
    validate_integer("episodes", episode_count, minimum=2)
    data_config = _get_data_config(model, data, options)
    store = open_or_build_store(data, data_config, model.preprocessing, runner)
    evaluator = create_evaluator(store, model, runner)
    split = options.split or _choose_default_split(model, store)
    episode_spec = evaluator.resolve_episodes(split, episode_count, options)
    return EvaluationPlan(
        model, episode_spec.create_loader(store), options, runner, evaluator, episode_spec
    )


def plan_baseline(
    plan: EvaluationPlan, baseline_model: Model, data: EvaluationData
) -> EvaluationPlan:
    """Plan the evaluation of a second model on the same episodes. Runs no network.

    Args:
        plan: The first model's plan.
        baseline_model: The second model, for the same kind of task.
        data: The data that `plan` was made from.

    Returns:
        A plan with the same episodes in the baseline model's preprocessing.

    Raises:
        UserError: If the baseline model cannot read or solve the episodes, or was trained on
            their classes.
    """
    if plan.evaluator is None or plan.episode_spec is None:
        return EvaluationPlan(
            baseline_model, _load_episodes(baseline_model, data), plan.options, plan.runner
        )
    assert not isinstance(data, EpisodeSet)
    store = plan.evaluator.store
    if baseline_model.preprocessing != store.preprocessing:
        data_config = _get_data_config(plan.model, data, plan.options)
        store = open_or_build_store(data, data_config, baseline_model.preprocessing, plan.runner)
        _validate_same_examples(plan.evaluator.store, store)
    class_index = plan.episode_spec.class_index
    is_seen = find_known_classes(store.fingerprints, class_index, baseline_model.fingerprints)
    if is_seen.any() and plan.episode_spec.split != "train":
        raise UserError(
            f"It was trained on {is_seen.sum():,} of the {len(class_index):,} {store.class_noun} "
            f"to score ({format_list(class_index.names[is_seen].tolist())}). "
            "Use a split or data that neither model was trained on."
        )
    return EvaluationPlan(
        baseline_model, plan.episode_spec.create_loader(store), plan.options, plan.runner
    )


def _validate_same_examples(store: Store, baseline_store: Store) -> None:
    """Check that an example index means the same in two stores of one source."""
    is_same_layout = (
        np.array_equal(store.names, baseline_store.names)
        and np.array_equal(store.offsets, baseline_store.offsets)
        and np.array_equal(store.distinct_counts, baseline_store.distinct_counts)
    )
    if not is_same_layout:
        raise UserError(
            f"Its preprocessing ({baseline_store.preprocessing}) retains different examples from "
            f"the first model's ({store.preprocessing}). Remove duplicate examples from the data."
        )


def _get_data_config(
    model: Model, data: DataSource | Store, options: EvaluationOptions
) -> DataConfig:
    """Read and split a source as in training, if it is the one that the model was trained on."""
    if isinstance(data, str | Path):
        source_name = get_source_name(data)
    else:
        source_name = "the table" if model.recipe.network.is_regression else "arrays"
    defaults = model.recipe.data if source_name == model.provenance.source else DataConfig()
    return DataConfig(
        split=defaults.split,
        classes=defaults.classes,
        path_column=options.path_column or defaults.path_column,
        label_column=options.label_column or defaults.label_column,
    )


def _choose_default_split(model: Model, store: Store) -> str:
    if store.is_random_split:
        class_index = store.get_class_index("all")
        if not find_known_classes(store.fingerprints, class_index, model.fingerprints).any():
            return "all"
    skipped_count = int((store.splits != "test").sum())
    if skipped_count:
        logger.info(
            "Skipped %s, which are not in the test split. "
            "--split all selects all that the model was not trained on.",
            f"{skipped_count:,} of {len(store.names):,} {store.class_noun}",
        )
    return "test"


def _is_episodes_file(data: EvaluationData) -> bool:
    if not isinstance(data, str | Path) or not is_hdf5_path(data):
        return False
    with open_hdf5(resolve_path(data), "store", "episodes", verify=False) as file:
        return file.kind == "episodes"


def _load_episodes(model: Model, data: Any) -> EpisodeSet:
    """Return saved episodes with the model's preprocessing, after checking for leaked classes."""
    episodes = data if isinstance(data, EpisodeSet) else EpisodeSet.load(data)
    input_spec = model.preprocessing
    if episodes.preprocessing is None:
        if model.recipe.network.is_regression or episodes.targets is not None:
            raise UserError("Regression episodes must be sampled from the model's own store.")
        lazy_inputs = to_lazy_inputs(episodes.inputs)
        inputs, fingerprints = create_preprocessor(input_spec).load_inputs(lazy_inputs)
        episodes = replace(
            episodes, inputs=inputs, fingerprints=fingerprints, preprocessing=input_spec
        )
    if episodes.preprocessing != input_spec:
        raise UserError(
            f"The model takes {input_spec} inputs, but the episodes hold {episodes.preprocessing}."
        )
    _check_training_overlap(model, episodes)
    return episodes


def _check_training_overlap(model: Model, episodes: EpisodeSet) -> None:
    fingerprints = episodes.fingerprints
    if fingerprints is None:
        fingerprints = compute_fingerprints(episodes.inputs)
    if episodes.split == "train" or not np.isin(fingerprints, model.fingerprints).any():
        return
    if episodes.split:
        raise UserError(f"The model was trained on some of these {episodes.split} classes.")
    logger.warning("The model was trained on some of these classes; this is not held-out accuracy.")
