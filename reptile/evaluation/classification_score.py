"""A classification model's accuracy on episodes."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self, override

import numpy as np

from reptile.evaluation.episode_predictor import Episodes
from reptile.evaluation.intervals import compute_mean_interval
from reptile.evaluation.score import (
    CountOrRange,
    Score,
    format_count,
    load_count,
    summarize_counts,
)
from reptile.sampling.episode import EpisodeIndices
from reptile.system.arrays import Float32Array


@dataclass(frozen=True, kw_only=True)
class ClassificationScore(Score):
    """Mean accuracy over episodes.

    Attributes:
        accuracy: Mean query accuracy, as a fraction.
        ways: Classes per episode.
        queries: Queries per class.
        transductive: Whether an episode's queries shared batch statistics.
        within_group: Whether each episode's classes came from one group.
    """

    metric_name = "accuracy"

    accuracy: float
    ways: CountOrRange
    queries: int
    transductive: bool
    within_group: bool

    def __str__(self) -> str:
        protocol = [f"{self.split or 'given'} classes"]
        if self.within_group:
            protocol.append("within one group")
        protocol.append(f"{self.episodes:,} episodes")
        protocol.append("transductive" if self.transductive else "not transductive")
        estimate = f"{self.accuracy:.2%} ± {self.ci95:.2%}"
        return f"{self.episode_shape}: {estimate} ({', '.join(protocol)})"

    @property
    def episode_shape(self) -> str:
        """The ways and shots, such as "5-way 1-shot"."""
        return f"{format_count(self.ways)}-way {format_count(self.shots)}-shot"

    @property
    @override
    def selection_metric(self) -> float:
        return self.accuracy

    @override
    def format_brief(self) -> str:
        return f"{self.accuracy:.1%} ({self.episode_shape})"

    @override
    def to_metrics(self) -> dict[str, float]:
        return {"validation_accuracy": self.accuracy, "validation_ci95": self.ci95}

    @override
    def to_dict(self) -> dict[str, Any]:
        return {
            "accuracy": self.accuracy,
            "ci95": self.ci95,
            "ways": self.ways,
            "shots": self.shots,
            "queries": self.queries,
            "episodes": self.episodes,
            "split": self.split,
            "transductive": self.transductive,
            "within_group": self.within_group,
        }

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Self:
        """Restore a score from the result of `to_dict`."""
        return cls(
            accuracy=saved["accuracy"],
            ci95=saved["ci95"],
            ways=load_count(saved["ways"]),
            shots=load_count(saved["shots"]),
            queries=saved["queries"],
            episodes=saved["episodes"],
            split=saved["split"],
            transductive=saved["transductive"],
            within_group=saved["within_group"],
        )


def compute_classification_score(
    episodes: Episodes,
    predictions: Iterable[tuple[EpisodeIndices, Float32Array]],
    *,
    transductive: bool,
) -> ClassificationScore:
    """Compute the mean accuracy of predictions.

    Args:
        episodes: The episodes that were predicted.
        predictions: Each episode with its logits, shape (queries, ways).
        transductive: Whether the predictions were transductive; recorded in the score.

    Returns:
        The mean accuracy over episodes, with its interval.

    Raises:
        UserError: If there are fewer than 2 episodes.
    """
    accuracies = []
    way_counts = set()
    shot_counts = set()
    queries_per_class = 0
    digest = hashlib.sha256()
    for episode, logits in predictions:
        accuracies.append(float(np.mean(logits.argmax(1) == episode.query_labels)))
        way_counts.add(len(episode.classes))
        shot_counts.update(np.bincount(episode.support_labels).tolist())
        queries_per_class = len(episode.query_indices) // len(episode.classes)
        digest.update(episode.to_bytes())
    accuracy, ci95 = compute_mean_interval(accuracies)
    return ClassificationScore(
        accuracy=accuracy,
        ci95=ci95,
        ways=summarize_counts(way_counts),
        shots=summarize_counts(shot_counts),
        queries=queries_per_class,
        episodes=len(accuracies),
        split=episodes.split,
        transductive=transductive,
        within_group=episodes.within_group,
        per_episode=tuple(accuracies),
        episodes_sha256=digest.hexdigest(),
    )
