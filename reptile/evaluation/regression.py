"""Evaluating and calibrating regression models."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property
from typing import override

import numpy as np

from reptile.data.class_index import ClassIndex
from reptile.data.store import Store
from reptile.errors import UserError
from reptile.evaluation.baselines import fit_pooled_model
from reptile.evaluation.episode_predictor import EpisodePredictor, Episodes
from reptile.evaluation.evaluator import EpisodeSpec, EvaluationOptions, Evaluator
from reptile.evaluation.regression_score import RegressionScore, compute_regression_score
from reptile.evaluation.score import Score
from reptile.modeling.calibration import INTERVAL_COVERAGE, Z_90, Calibration
from reptile.modeling.model import Model
from reptile.sampling.episode_samplers import IntOrRange, count_max_support_rows
from reptile.sampling.loader import EpisodeLoader
from reptile.system.progress import ProgressCallback, ignore_progress

logger = logging.getLogger(__name__)

DEFAULT_SHOTS = 5
CURVE_SHOTS = (0, 1, 2, 5, 10, 20)

_MIN_EPISODES = 50  # of a held-out score, or of a point on the learning curve
_MAX_CURVE_EPISODES = 400
_MAX_VALIDATION_EPISODES = 500
_MIN_TASK_FRACTION = 0.5  # of the tasks, that must have enough rows for a support size


@dataclass(frozen=True)
class RegressionSplit:
    """A set of tasks, and the episodes that `evaluate` would sample from it by default.

    Attributes:
        store: The table's rows.
        task_index: The rows of each task.
        name: The split's name, which scores record.
        queries: Maximum number of queries in an episode.
    """

    store: Store
    task_index: ClassIndex
    name: str
    queries: int

    @cached_property
    def max_shots(self) -> int:
        """The largest support size that most tasks, and at least 2, allow; −1 without 2 tasks."""
        support_sizes = count_max_support_rows(self.task_index, self.store.timestamps)
        if len(support_sizes) < 2:
            return -1
        descending_sizes = np.sort(support_sizes)[::-1]
        return int(descending_sizes[max(1, int(_MIN_TASK_FRACTION * len(descending_sizes)))])

    @property
    def is_scorable(self) -> bool:
        """Whether enough tasks have a support row and a query row."""
        return self.max_shots >= 1

    def create_spec(
        self, episode_count: int, shots: IntOrRange | None = None, seed: int = 0
    ) -> EpisodeSpec:
        """Specify episodes of this split.

        Args:
            episode_count: Number of episodes.
            shots: Support rows. Default: `DEFAULT_SHOTS`, or as many as most tasks allow.
            seed: Seed of the episodes.

        Returns:
            The specification.
        """
        return EpisodeSpec(
            split=self.name,
            class_index=self.task_index,
            ways=None,
            shots=min(DEFAULT_SHOTS, max(1, self.max_shots)) if shots is None else shots,
            queries=self.queries,
            episode_count=episode_count,
            seed=seed,
        )

    def create_episodes(self, episode_count: int, shots: int | None = None) -> EpisodeLoader:
        """Create the loader for `create_spec(episode_count, shots)`."""
        return self.create_spec(episode_count, shots).create_loader(self.store)

    def create_curve_episodes(self, episode_count: int) -> dict[int, EpisodeLoader]:
        """Create a loader of 50 to 400 episodes for each feasible size in `CURVE_SHOTS`."""
        episode_count = min(max(episode_count, _MIN_EPISODES), _MAX_CURVE_EPISODES)
        return {
            shots: self.create_episodes(episode_count, shots)
            for shots in CURVE_SHOTS
            if shots <= self.max_shots
        }


class RegressionEvaluator(Evaluator):
    """Scores squared error beside baselines, and calibrates prediction intervals."""

    @staticmethod
    @override
    def validate_options(options: EvaluationOptions) -> None:
        if options.ways or options.within_group or options.transductive:
            raise UserError(
                "A regression episode has one task. Omit --ways, --within-group and --transductive."
            )

    @staticmethod
    @override
    def validate_episodes(model: Model, episodes: Episodes) -> None:
        if not model.calibration.pooled_coefficients:
            raise UserError(
                f"The regression checkpoint of step {model.step:,} has no fitted baselines or "
                "interval calibration. Finish the run, and evaluate its model."
            )

    @staticmethod
    @override
    def score_episodes(
        episode_predictor: EpisodePredictor,
        episodes: Episodes,
        *,
        transductive: bool = False,
        on_progress: ProgressCallback = ignore_progress,
    ) -> RegressionScore:
        predictions = episode_predictor.predict_episodes(episodes, on_progress=on_progress)
        return compute_regression_score(episode_predictor.model, episodes, predictions)

    @override
    def resolve_episodes(
        self, split: str, episode_count: int, options: EvaluationOptions
    ) -> EpisodeSpec:
        tasks = self._get_split(split, options.queries)
        return tasks.create_spec(episode_count, options.shots, options.seed)

    @override
    def validate_model(self, model: Model) -> RegressionScore | None:
        split = self._get_split("validation")
        if not split.is_scorable:
            return None
        episodes = split.create_episodes(min(self._config.episodes, _MAX_VALIDATION_EPISODES))
        model = replace(
            model, calibration=Calibration(pooled_coefficients=self._pooled_coefficients)
        )
        return self.score_episodes(self.create_episode_predictor(model), episodes)

    @override
    def calibrate_model(self, model: Model) -> Model:
        split = self._get_split("validation")
        if not split.is_scorable:
            logger.info("The validation split is too small; calibrating on training tasks.")
            split = self._get_split("train")
        episode_predictor = self.create_episode_predictor(replace(model, calibration=Calibration()))
        interval_scales = {
            shots: _fit_interval_scale(episode_predictor, episodes)
            for shots, episodes in split.create_curve_episodes(self._config.episodes).items()
        }
        calibration = Calibration(
            interval_scales=interval_scales, pooled_coefficients=self._pooled_coefficients
        )
        return replace(model, calibration=calibration)

    @override
    def create_held_out_episodes(self) -> list[EpisodeLoader]:
        split = self.get_held_out_split()
        if not split.is_scorable:
            return []
        return [split.create_episodes(max(_MIN_EPISODES, self._config.episodes))]

    @override
    def add_learning_curve(self, model: Model, episodes: EpisodeLoader, score: Score) -> Score:
        assert isinstance(score, RegressionScore)
        split = self._get_split(episodes.split, episodes.queries)
        episode_predictor = self.get_episode_predictor(model)
        curve_points = []
        for shots, curve_episodes in split.create_curve_episodes(len(episodes)).items():
            if shots == score.shots:  # a second sample would contradict the first
                curve_score = score
            else:
                curve_score = self.score_episodes(episode_predictor, curve_episodes)
            curve_points.append(curve_score.to_curve_point())
        return replace(score, by_shots=curve_points)

    def get_held_out_split(self) -> RegressionSplit:
        """Return the test split if it is enabled and scorable, else the validation split."""
        use_test_split = self._config.test and self._get_split("test").is_scorable
        return self._get_split("test" if use_test_split else "validation")

    @cached_property
    def _pooled_coefficients(self) -> tuple[float, ...]:
        store = self.store
        assert store.targets is not None
        return fit_pooled_model(store.inputs, store.targets, store.get_class_index("train"))

    def _get_split(self, name: str, queries: int | None = None) -> RegressionSplit:
        if queries is None:
            queries = self._config.queries
        return RegressionSplit(self.store, self.get_unseen_classes(name), name, queries)


def _fit_interval_scale(episode_predictor: EpisodePredictor, episodes: EpisodeLoader) -> float:
    """Return the factor on standard deviations at which intervals have their nominal coverage."""
    z_scores = []
    weights = []
    for episode, means_and_stds in episode_predictor.predict_episodes(episodes):
        means, stds = means_and_stds.T
        z_scores.append(abs(means - episode.query_labels) / stds)
        weights.append(np.full(len(means), 1 / len(means)))  # episodes count equally
    z_quantile = np.quantile(
        np.concatenate(z_scores),
        INTERVAL_COVERAGE,
        weights=np.concatenate(weights),
        method="inverted_cdf",
    )
    return float(z_quantile) / Z_90
