"""The evaluator that `train` and `evaluate` share."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from reptile.data.class_index import ClassIndex
from reptile.data.fingerprints import find_known_classes
from reptile.data.store import Store
from reptile.evaluation.episode_predictor import EpisodePredictor, Episodes
from reptile.evaluation.score import Score
from reptile.modeling.model import Model
from reptile.modeling.predictor import Predictor
from reptile.sampling.episode_samplers import IntOrRange
from reptile.sampling.loader import EpisodeLoader
from reptile.system.progress import ProgressCallback, ignore_progress

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class EvaluationOptions:
    """The keywords of `evaluate` that select its data and protocol. None selects the default."""

    ways: IntOrRange | None = None
    shots: IntOrRange | None = None
    queries: int | None = None
    episodes: int | None = None
    split: str | None = None
    within_group: bool = False
    transductive: bool = False
    seed: int = 0
    path_column: str | None = None
    label_column: str | None = None


@dataclass(frozen=True, kw_only=True)
class EpisodeSpec:
    """Everything that determines a sequence of episodes, apart from the examples' values."""

    split: str
    class_index: ClassIndex
    ways: IntOrRange | None  # None for regression
    shots: IntOrRange
    queries: int
    episode_count: int
    seed: int = 0
    within_group: bool = False

    def create_loader(self, store: Store) -> EpisodeLoader:
        """Create the episodes' loader.

        Args:
            store: The store that `class_index` indexes, or the same examples in the same order
                with another preprocessing.

        Returns:
            A bounded loader.

        Raises:
            UserError: If the classes are too few or too small for such episodes.
        """
        return EpisodeLoader.from_class_index(
            store.inputs,
            self.class_index,
            split=self.split,
            input_spec=store.preprocessing,
            fingerprints=store.fingerprints,
            targets=store.targets,
            order=store.timestamps,
            ways=self.ways,
            shots=self.shots,
            queries=self.queries,
            episodes=self.episode_count,
            seed=self.seed,
            within_group=self.within_group,
        )


class Evaluator(ABC):
    """Selects a store's episodes, and scores and calibrates models on them.

    The static methods need no store, so they also serve saved episodes.

    Attributes:
        store: The data that episodes are sampled from.
    """

    def __init__(self, store: Store, model: Model, predictor: Predictor) -> None:
        """Create an evaluator for one network.

        Args:
            store: The data to sample episodes from, preprocessed for `model`.
            model: Supplies the recipe and the fingerprints of the training classes. The methods
                accept any state of the same training run.
            predictor: Runs the model's network, locally or on workers.
        """
        self.store = store
        self._model = model
        self._config = model.recipe.evaluation
        self._predictor = predictor
        self._unseen_classes: dict[str, ClassIndex] = {}
        self._episode_predictor: EpisodePredictor | None = None

    @staticmethod
    @abstractmethod
    def validate_options(options: EvaluationOptions) -> None:
        """Raise `UserError` if an option does not apply to this kind of task."""

    @staticmethod
    @abstractmethod
    def validate_episodes(model: Model, episodes: Episodes) -> None:
        """Raise `UserError` if `model` cannot be scored on `episodes`. Runs no network."""

    @staticmethod
    @abstractmethod
    def score_episodes(
        episode_predictor: EpisodePredictor,
        episodes: Episodes,
        *,
        transductive: bool = False,
        on_progress: ProgressCallback = ignore_progress,
    ) -> Score:
        """Predict episodes and compute their score.

        Args:
            episode_predictor: Holds the model and the inputs that `episodes` index.
            episodes: A bounded loader or a fixed set.
            transductive: Whether an episode's queries share batch statistics.
            on_progress: Receives the number of completed episodes.

        Returns:
            The mean metric over the episodes, with its interval.

        Raises:
            UserError: If there are too few episodes or tasks for an interval.
        """

    @abstractmethod
    def resolve_episodes(
        self, split: str, episode_count: int, options: EvaluationOptions
    ) -> EpisodeSpec:
        """Apply defaults to the options of `evaluate`.

        Args:
            split: The split to sample from.
            episode_count: Number of episodes.
            options: Supplies the other options.

        Returns:
            The episodes' specification, over the classes that the model was not trained on.

        Raises:
            UserError: If an option is invalid, or the split has too few classes.
        """

    @abstractmethod
    def validate_model(self, model: Model) -> Score | None:
        """Score `model` on fixed validation episodes; None if the split is too small."""

    @abstractmethod
    def calibrate_model(self, model: Model) -> Model:
        """Return `model` calibrated on the validation split, or without one on the train split."""

    @abstractmethod
    def create_held_out_episodes(self) -> Sequence[EpisodeLoader]:
        """Create the episodes of each held-out score.

        Returns:
            Loaders on the test split, or on the validation split if the test split is too small
            or `evaluation.test` is false. Empty if that split is too small as well.
        """

    def score_held_out(self, model: Model) -> list[Score]:
        """Score a calibrated `model` on each of `create_held_out_episodes()`."""
        episode_predictor = self.get_episode_predictor(model)
        return [
            self.add_learning_curve(
                model, episodes, self.score_episodes(episode_predictor, episodes)
            )
            for episodes in self.create_held_out_episodes()
        ]

    def add_learning_curve(self, model: Model, episodes: EpisodeLoader, score: Score) -> Score:
        """Extend a score with the metric at other support sizes, if its kind has that field.

        Args:
            model: The model that was scored.
            episodes: The episodes that it was scored on, from this evaluator's store.
            score: The result.

        Returns:
            The extended score; by default, `score` itself.
        """
        return score

    def get_episode_predictor(self, model: Model) -> EpisodePredictor:
        """Return a predictor for `model`, with its cache if it was the last one requested."""
        if self._episode_predictor is None or self._episode_predictor.model is not model:
            self._episode_predictor = self.create_episode_predictor(model)
        return self._episode_predictor

    def create_episode_predictor(self, model: Model) -> EpisodePredictor:
        """Create a predictor for `model` over the store's inputs, with an empty cache."""
        return EpisodePredictor(model, self._predictor, self.store.inputs)

    def get_unseen_classes(self, split: str) -> ClassIndex:
        """Return a split's classes, without those that the model was trained on.

        Args:
            split: "validation", "test" or "all"; or "train", from which nothing is excluded.

        Returns:
            The index of the classes, or for regression of the tasks.

        Raises:
            UserError: If the split is unknown.
        """
        if split not in self._unseen_classes:
            self._unseen_classes[split] = self._select_unseen_classes(split)
        return self._unseen_classes[split]

    def _select_unseen_classes(self, split: str) -> ClassIndex:
        store = self.store
        class_index = store.get_class_index(split)
        if split == "train":
            return class_index
        is_seen = find_known_classes(store.fingerprints, class_index, self._model.fingerprints)
        if is_seen.any():
            counts = f"{is_seen.sum():,} of {len(class_index):,} {store.class_noun}"
            logger.info("Skipped %s, which the model was trained on.", counts)
        return class_index.select_classes(~is_seen)
