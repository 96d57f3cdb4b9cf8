"""The measurements that a run report shows beside the held-out scores."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from reptile.data.class_index import ClassIndex
from reptile.data.input_spec import TableSchema
from reptile.data.store import Store
from reptile.data.tabular.encoding import unstandardize_values
from reptile.evaluation.classification import ClassificationEvaluator, ClassificationSplit
from reptile.evaluation.classification_score import ClassificationScore
from reptile.evaluation.confusion import ConfusedPair, find_confused_pairs
from reptile.evaluation.episode_predictor import EpisodePredictor
from reptile.evaluation.regression import RegressionEvaluator
from reptile.evaluation.score import Score
from reptile.modeling.calibration import Z_90
from reptile.modeling.model import Model
from reptile.modeling.predictor import InferenceMode
from reptile.sampling.episode import Episode, EpisodeIndices
from reptile.sampling.loader import EpisodeLoader
from reptile.system.arrays import AnyArray, Float32Array

CONFUSION_FOLDS = 5
CONFUSION_EXAMPLES_PER_CLASS = 20

_CONFUSION_CLASSES = 2000
_CURVE_SHOTS = (1, 2, 3, 5, 10)
_CURVE_EPISODES = 500  # with fewer, the curve would mostly show sampling noise
_QUERIES_PER_CLASS = 5
_SUBSAMPLE_FACTOR = 20  # the initial model and the example use 1/20 of `evaluation.episodes`

_PLOT_COUNT = 6
_PLOT_EPISODES = 3 * _PLOT_COUNT  # episodes may repeat a task
_PLOT_QUERIES = 60
_MIN_AXIS_VALUES = 3  # categorical and constant features have fewer distinct values


@dataclass(frozen=True)
class ClassificationReportData:
    """The supplementary measurements of a classification run; empty without held-out classes.

    Attributes:
        initial_score: The initial model's score on a prefix of the first held-out episodes.
        example_episode: An episode with a misclassified query, if there is one.
        example_predictions: The predicted label of each of its queries.
        scores_by_shots: The learning curve, which reuses the held-out scores.
        confused_pairs: In descending order of error rate.
        class_images: One example of each confused class, by class name.
    """

    initial_score: ClassificationScore | None = None
    example_episode: Episode | None = None
    example_predictions: list[int] = field(default_factory=list)
    scores_by_shots: list[ClassificationScore] = field(default_factory=list)
    confused_pairs: list[ConfusedPair] = field(default_factory=list)
    class_images: dict[Any, AnyArray] = field(default_factory=dict)


class PredictionPlotData(NamedTuple):
    """One regression episode in the table's units, with its queries sorted along the x-axis."""

    task_id: str
    x_label: str
    support_x: AnyArray  # shape (support rows,)
    support_targets: AnyArray
    query_x: AnyArray  # shape (queries,)
    query_targets: AnyArray
    predictions: AnyArray
    half_widths: AnyArray  # of the prediction intervals


def collect_classification_data(
    evaluator: ClassificationEvaluator,
    model: Model,
    initial_model: Model,
    held_out: Sequence[Score],
) -> ClassificationReportData:
    """Measure what a classification report shows, on the held-out split.

    Args:
        evaluator: The run's evaluator.
        model: The trained, calibrated model.
        initial_model: The model at step 0.
        held_out: The result of `evaluator.score_held_out(model)`.

    Returns:
        The measurements. The learning curve and the confused pairs are omitted for a model that
        runs its inner loop in each episode, since they would take minutes.
    """
    split = evaluator.get_held_out_split()
    if not split.way_counts:
        return ClassificationReportData()
    ways = split.way_counts[0]
    config = model.recipe.evaluation
    episode_count = max(2, config.episodes // _SUBSAMPLE_FACTOR)
    held_out_prefix = split.create_episodes(ways, 1, episode_count)
    example_candidates = split.create_episodes(ways, 1, episode_count, _QUERIES_PER_CLASS)
    assert held_out_prefix is not None
    assert example_candidates is not None

    episode_predictor = evaluator.get_episode_predictor(model)
    initial_predictor = evaluator.create_episode_predictor(initial_model)
    example, logits = _select_example_episode(episode_predictor, example_candidates)
    pixels = evaluator.store.pixels
    data = ClassificationReportData(
        initial_score=evaluator.score_episodes(initial_predictor, held_out_prefix),
        example_episode=example.gather_episode(pixels),
        example_predictions=logits.argmax(1).tolist(),
    )
    if model.inference_mode is not InferenceMode.EMBEDDING:
        return data
    if config.episodes >= _CURVE_EPISODES:
        data = replace(data, scores_by_shots=_score_by_shots(episode_predictor, split, held_out))
    confused_pairs = _cross_validate_confusions(episode_predictor, split.class_index)
    class_index = split.class_index
    first_rows = class_index.rows[class_index.starts]
    first_row_by_name = dict(zip(class_index.names.tolist(), first_rows, strict=True))
    class_images = {
        name: pixels[first_row_by_name[name]] for pair in confused_pairs for name in pair.labels
    }
    return replace(data, confused_pairs=confused_pairs, class_images=class_images)


def collect_prediction_plots(
    evaluator: RegressionEvaluator, model: Model
) -> list[PredictionPlotData]:
    """Predict a few held-out tasks for a regression report.

    Args:
        evaluator: The run's evaluator.
        model: The trained, calibrated model.

    Returns:
        One episode for each of up to 6 tasks; empty without held-out tasks.
    """
    split = replace(evaluator.get_held_out_split(), queries=_PLOT_QUERIES)
    if not split.is_scorable:
        return []
    episodes = split.create_episodes(_PLOT_EPISODES)
    plots_by_task: dict[str, PredictionPlotData] = {}
    for episode, predictions in evaluator.get_episode_predictor(model).predict_episodes(episodes):
        plot = _create_plot_data(evaluator.store, episode, predictions)
        plots_by_task.setdefault(plot.task_id, plot)
    return list(plots_by_task.values())[:_PLOT_COUNT]


def _select_example_episode(
    episode_predictor: EpisodePredictor, episodes: EpisodeLoader
) -> tuple[EpisodeIndices, Float32Array]:
    """Return the first episode with a misclassified query, or else the last, with its logits."""
    for episode, logits in episode_predictor.predict_episodes(episodes):
        if (logits.argmax(1) != episode.query_labels).any():
            break
    return episode, logits


def _score_by_shots(
    episode_predictor: EpisodePredictor, split: ClassificationSplit, held_out: Sequence[Score]
) -> list[ClassificationScore]:
    """Score each feasible shot count, reusing held-out scores so that each has one estimate."""
    ways = split.way_counts[0]
    held_out_by_shots = {
        score.shots: score
        for score in held_out
        if isinstance(score, ClassificationScore) and score.ways == ways
    }
    scores = []
    for shots in _CURVE_SHOTS:
        episodes = split.create_episodes(ways, shots, _CURVE_EPISODES, _QUERIES_PER_CLASS)
        if shots in held_out_by_shots:
            scores.append(held_out_by_shots[shots])
        elif episodes is not None:
            scores.append(ClassificationEvaluator.score_episodes(episode_predictor, episodes))
    return scores


def _cross_validate_confusions(
    episode_predictor: EpisodePredictor, class_index: ClassIndex
) -> list[ConfusedPair]:
    """Classify among all classes at once, so that any pair can be confused."""
    class_index = class_index.select_classes(class_index.sizes > 1)
    sizes = class_index.sizes[:_CONFUSION_CLASSES].clip(max=CONFUSION_EXAMPLES_PER_CLASS)
    is_present = np.arange(CONFUSION_EXAMPLES_PER_CLASS) < sizes[:, None]
    labels, indices_in_class = np.nonzero(is_present)  # each of shape (examples,)
    rows = class_index.rows[class_index.starts[labels] + indices_in_class]
    embeddings = episode_predictor.compute_embeddings(rows)
    model = episode_predictor.model
    predicted_labels = np.zeros_like(labels)
    for fold_index in range(min(CONFUSION_FOLDS, sizes.max())):
        is_query = indices_in_class % CONFUSION_FOLDS == fold_index
        logits = model.head.predict_queries(
            embeddings[~is_query], labels[~is_query], embeddings[is_query], model.calibration
        )
        predicted_labels[is_query] = logits.argmax(1)
    return find_confused_pairs(class_index.names, labels, predicted_labels)


def _create_plot_data(
    store: Store, episode: EpisodeIndices, means_and_stds: Float32Array
) -> PredictionPlotData:
    schema = store.preprocessing.table
    assert schema is not None
    means, stds = means_and_stds.T
    x_label, x_values = _choose_x_axis(store, schema, episode, means)
    support_x, query_x = np.split(x_values, [len(episode.support_indices)])
    order = query_x.argsort()
    return PredictionPlotData(
        task_id=str(episode.classes.item()),
        x_label=x_label,
        support_x=support_x,
        support_targets=unstandardize_values(episode.support_labels, schema.target),
        query_x=query_x[order],
        query_targets=unstandardize_values(episode.query_labels[order], schema.target),
        predictions=unstandardize_values(means[order], schema.target),
        half_widths=Z_90 * schema.target.scale * stds[order],
    )


def _choose_x_axis(
    store: Store, schema: TableSchema, episode: EpisodeIndices, query_means: Float32Array
) -> tuple[str, AnyArray]:
    """Return the label and the support and query values of time, or of the smoothest feature."""
    rows = np.concatenate([episode.support_indices, episode.query_indices])
    if store.timestamps is not None:
        elapsed = store.timestamps[rows] - store.timestamps[rows[0]]
        return f"{schema.order}, relative to the first row shown", elapsed
    column_offsets = np.cumsum([0, *(column.width for column in schema.features[:-1])])
    feature_values = store.inputs[rows][:, column_offsets].T  # shape (features, rows)

    def rank_feature(feature_index: int) -> tuple[bool, float]:
        query_values = feature_values[feature_index, len(episode.support_indices) :]
        has_few_values = len(np.unique(query_values)) < _MIN_AXIS_VALUES
        total_variation = abs(np.diff(query_means[query_values.argsort()])).sum()
        return has_few_values, float(total_variation)

    best_index = min(range(len(feature_values)), key=rank_feature)
    column = schema.features[best_index]
    return column.name, unstandardize_values(feature_values[best_index], column)
