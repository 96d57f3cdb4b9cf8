"""Evaluating and calibrating classification models."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import override

import numpy as np

from reptile.data.class_index import ClassIndex
from reptile.errors import UserError, format_list
from reptile.evaluation.classification_score import (
    ClassificationScore,
    compute_classification_score,
)
from reptile.evaluation.episode_predictor import EpisodePredictor, Episodes
from reptile.evaluation.evaluator import EpisodeSpec, EvaluationOptions, Evaluator
from reptile.modeling.calibration import Calibration, fit_temperature
from reptile.modeling.model import Model
from reptile.modeling.predictor import InferenceMode, Predictor
from reptile.sampling.episode_samplers import IntOrRange, IntRange
from reptile.sampling.episode_set import EpisodeSet
from reptile.sampling.loader import DEFAULT_WAYS, EpisodeLoader
from reptile.system.arrays import AnyArray, Float32Array, IndexArray
from reptile.system.progress import ProgressCallback, ignore_progress

logger = logging.getLogger(__name__)

STANDARD_WAYS = (5, 20)
STANDARD_SHOTS = (1, 5)

_VALIDATION_QUERIES = 5
_VALIDATION_EPISODES = 200
_FINE_TUNING_VALIDATION_EPISODES = 100  # each one runs the inner loop
_SIMILARITY_EPISODES = 100
_RETAINED_CLASS_FRACTION = 0.9  # the default query count may exclude the smallest other classes


@dataclass(frozen=True)
class ClassificationSplit:
    """A set of classes, and the episodes that `evaluate` would sample from it by default.

    Attributes:
        model: Supplies the default query count and the head's output count.
        inputs: Shape (examples, *input shape).
        class_index: The rows of `inputs` in each class.
        name: The split's name, which scores record.
    """

    model: Model
    inputs: AnyArray
    class_index: ClassIndex
    name: str

    @property
    def way_counts(self) -> list[int]:
        """The standard way counts that the classes allow, or else the largest possible one."""
        class_count = int((self.class_index.sizes > 1).sum())
        output_count = self.model.classification_head.output_count
        candidates = [output_count] if output_count else STANDARD_WAYS
        way_counts = [ways for ways in candidates if ways <= class_count]
        if way_counts or class_count < 2:
            return way_counts
        return [class_count]

    def create_episodes(
        self, ways: int, shots: int, episode_count: int, max_queries: int | None = None
    ) -> EpisodeLoader | None:
        """Create episodes with seed 0.

        Args:
            ways: Classes per episode.
            shots: Support examples per class.
            episode_count: Number of episodes.
            max_queries: Upper bound on queries per class. Default: `evaluation.queries`.

        Returns:
            The loader, or None if fewer than `ways` classes have more than `shots` examples.
        """
        if (self.class_index.sizes > shots).sum() < ways:
            return None
        max_queries = max_queries or self.model.recipe.evaluation.queries
        queries, min_class_size = _choose_query_count(self.class_index, ways, shots, max_queries)
        return EpisodeLoader.from_class_index(
            self.inputs,
            self.class_index.select_classes(self.class_index.sizes >= min_class_size),
            split=self.name,
            ways=ways,
            shots=shots,
            queries=queries,
            episodes=episode_count,
            seed=0,
        )

    def create_standard_episodes(
        self, way_counts: Sequence[int], episode_count: int
    ) -> list[EpisodeLoader]:
        """Create a loader for each feasible pair of `way_counts` and `STANDARD_SHOTS`."""
        loaders = (
            self.create_episodes(ways, shots, episode_count)
            for ways in way_counts
            for shots in STANDARD_SHOTS
        )
        return [loader for loader in loaders if loader is not None]


class ClassificationEvaluator(Evaluator):
    """Scores accuracy on N-way K-shot episodes, and calibrates softmax temperatures."""

    @staticmethod
    @override
    def validate_options(options: EvaluationOptions) -> None:
        """Accept every option."""

    @staticmethod
    @override
    def validate_episodes(model: Model, episodes: Episodes) -> None:
        if isinstance(episodes, EpisodeSet):
            max_ways = episodes.classes.shape[1]
        else:
            max_ways = _get_max_ways(episodes.ways)
        model.classification_head.validate_way_count(max_ways)

    @staticmethod
    @override
    def score_episodes(
        episode_predictor: EpisodePredictor,
        episodes: Episodes,
        *,
        transductive: bool = False,
        on_progress: ProgressCallback = ignore_progress,
    ) -> ClassificationScore:
        predictions = episode_predictor.predict_episodes(
            episodes, transductive=transductive, on_progress=on_progress
        )
        return compute_classification_score(episodes, predictions, transductive=transductive)

    @override
    def resolve_episodes(
        self, split: str, episode_count: int, options: EvaluationOptions
    ) -> EpisodeSpec:
        class_index = self.get_unseen_classes(split)
        self._validate_class_count(split, _get_max_ways(options.ways or 2))
        ways = options.ways
        if ways is None:
            ways = min(
                self._model.classification_head.output_count or DEFAULT_WAYS, len(class_index)
            )
        shots = 1 if options.shots is None else options.shots
        queries = options.queries
        if queries is None:
            queries, min_size = _choose_query_count(class_index, ways, shots, self._config.queries)
            is_small = class_index.sizes < min_size
            if is_small.any():
                names = format_list(class_index.names[is_small].tolist())
                logger.info("Skipped classes with fewer than %d examples: %s.", min_size, names)
            class_index = class_index.select_classes(~is_small)
        return EpisodeSpec(
            split=split,
            class_index=class_index,
            ways=ways,
            shots=shots,
            queries=queries,
            episode_count=episode_count,
            seed=options.seed,
            within_group=options.within_group,
        )

    @override
    def validate_model(self, model: Model) -> ClassificationScore | None:
        split = self._get_split("validation")
        if not split.way_counts:
            return None
        episodes = split.create_episodes(
            split.way_counts[-1], 1, self._validation_episode_count, _VALIDATION_QUERIES
        )
        assert episodes is not None  # `way_counts` only counts classes that allow one shot
        # A single view is enough to rank checkpoints, at a fraction of the cost.
        return self.score_episodes(
            self.create_episode_predictor(model.with_view_count(1)), episodes
        )

    @override
    def calibrate_model(self, model: Model) -> Model:
        split = self._get_split("validation")
        if not split.way_counts:
            logger.info("The validation split is too small; calibrating on training classes.")
            split = self._get_split("train")
        episode_predictor = self.create_episode_predictor(model)
        return _calibrate_on_split(episode_predictor, split, self._validation_episode_count)

    @override
    def create_held_out_episodes(self) -> list[EpisodeLoader]:
        split = self.get_held_out_split()
        return split.create_standard_episodes(split.way_counts, self._config.episodes)

    def get_held_out_split(self) -> ClassificationSplit:
        """Return the test split if it is enabled and has 2 classes, else the validation split."""
        use_test_split = self._config.test and len(self.get_unseen_classes("test")) > 1
        return self._get_split("test" if use_test_split else "validation")

    @property
    def _validation_episode_count(self) -> int:
        if self._model.inference_mode is InferenceMode.EMBEDDING:
            return min(self._config.episodes, _VALIDATION_EPISODES)
        return min(self._config.episodes, _FINE_TUNING_VALIDATION_EPISODES)

    def _get_split(self, name: str) -> ClassificationSplit:
        class_index = self.get_unseen_classes(name)
        return ClassificationSplit(self._model, self.store.inputs, class_index, name)

    def _validate_class_count(self, split: str, ways: int) -> None:
        class_count = len(self.get_unseen_classes(split))
        if class_count < ways:
            alternative = "other data" if split == "all" else "--split all"
            raise UserError(
                f"{ways}-way episodes require {ways} classes, but split {split!r} has "
                f"{class_count:,} of the {len(self.store.names):,} available to score. "
                f"Reduce ways, or use {alternative}."
            )


def calibrate_on_examples(
    model: Model, predictor: Predictor, inputs: AnyArray, labels: IndexArray, episode_count: int
) -> Model:
    """Calibrate a model on examples in memory.

    Args:
        model: The model to calibrate.
        predictor: Runs the model's network.
        inputs: Preprocessed examples, shape (examples, *input shape).
        labels: Class labels, shape (examples,).
        episode_count: Number of episodes for each shot count.

    Returns:
        `model` with a new calibration; the default one if the examples allow no episode.
    """
    split = ClassificationSplit(model, inputs, ClassIndex.from_labels(labels), "train")
    return _calibrate_on_split(EpisodePredictor(model, predictor, inputs), split, episode_count)


def _calibrate_on_split(
    episode_predictor: EpisodePredictor, split: ClassificationSplit, episode_count: int
) -> Model:
    """Fit the head's own statistics, then a temperature for each shot count."""
    model = episode_predictor.model
    loaders = split.create_standard_episodes(split.way_counts[-1:], episode_count)
    if not loaders:
        return replace(model, calibration=Calibration())
    calibration = model.classification_head.fit_calibration(
        lambda: _embed_same_class_pairs(episode_predictor, loaders[0])
    )
    # The head uses its fitted statistics only once a temperature exists, so start from 1.
    episode_predictor.model = replace(
        model, calibration=replace(calibration, temperatures={1: 1.0})
    )
    temperatures = {}
    for loader in loaders:
        episodes, logits = zip(*episode_predictor.predict_episodes(loader), strict=True)
        labels = np.concatenate([episode.query_labels for episode in episodes])
        assert isinstance(loader.shots, int)
        temperatures[loader.shots] = fit_temperature(np.concatenate(logits), labels)
    return replace(model, calibration=replace(calibration, temperatures=temperatures))


def _embed_same_class_pairs(
    episode_predictor: EpisodePredictor, loader: EpisodeLoader
) -> Float32Array:
    """Embed one support example and one query per class; shape (pairs, 2, embedding size)."""
    pair_indices = []
    for episode_index in range(min(len(loader), _SIMILARITY_EPISODES)):
        episode = loader.get_indices(episode_index)
        labels = np.arange(len(episode.classes))
        support_indices = episode.support_indices[episode.support_labels.searchsorted(labels)]
        query_indices = episode.query_indices[episode.query_labels.searchsorted(labels)]
        pair_indices.append(np.stack([support_indices, query_indices], 1))
    return episode_predictor.compute_embeddings(np.concatenate(pair_indices))


def _choose_query_count(
    class_index: ClassIndex, ways: IntOrRange, shots: IntOrRange, max_queries: int
) -> tuple[int, int]:
    """Return the query count that most classes allow, and the class size that it requires."""
    max_ways = _get_max_ways(ways)
    min_shots, max_shots = IntRange.parse("shots", shots, 1)
    descending_sizes = np.sort(class_index.sizes[class_index.sizes > min_shots])[::-1]
    if len(descending_sizes) < max_ways:
        return 1, 0  # keep every class, so that the sampler's error names the small ones
    last_retained_index = max(max_ways - 1, int(_RETAINED_CLASS_FRACTION * len(descending_sizes)))
    available_queries = max(1, int(descending_sizes[last_retained_index]) - max_shots)
    queries = min(max_queries, available_queries)
    return queries, min_shots + queries


def _get_max_ways(ways: IntOrRange) -> int:
    return IntRange.parse("ways", ways, 2).maximum
