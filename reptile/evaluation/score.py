"""The base class of scores, their paired difference, and their number format."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, Self

import numpy as np

from reptile.errors import UserError
from reptile.evaluation.intervals import compute_mean_interval

type CountOrRange = int | tuple[int, int]  # (minimum, maximum) if it varies between episodes
type MetricName = Literal["accuracy", "mse"]

_SIGNIFICANT_DIGITS = 4


@dataclass(frozen=True)
class PairedDifference:
    """One model's metric minus another's, on the same episodes.

    Attributes:
        mean: The mean difference over episodes.
        ci95: Half-width of its 95% confidence interval.
        metric_name: The metric that was compared.
    """

    mean: float
    ci95: float
    metric_name: MetricName

    def __str__(self) -> str:
        if self.metric_name == "accuracy":
            estimate = f"{100 * self.mean:+.2f} ± {100 * self.ci95:.2f} percentage points"
        else:
            sign = "+" if self.mean >= 0 else ""
            estimate = f"{sign}{format_estimate(self.mean, self.ci95)} MSE"
        return f"{estimate}, paired by episode"

    def to_dict(self) -> dict[str, float]:
        """Return the difference's JSON representation."""
        return {"mean": self.mean, "ci95": self.ci95}


@dataclass(frozen=True, kw_only=True)
class Score(ABC):
    """A model's mean metric over episodes. Subtracting two scores gives a `PairedDifference`.

    Attributes:
        ci95: Half-width of the metric's 95% confidence interval.
        shots: Support examples per class, or support rows per task.
        episodes: Number of episodes.
        split: The split that the episodes were sampled from; empty if unknown.
        per_episode: The metric of each episode. Empty in a score that was loaded from JSON.
        episodes_sha256: A hash of the episodes' example indices and class names.
        episode_tasks: The task ID of each regression episode; None for classification.
    """

    metric_name: ClassVar[MetricName]

    ci95: float
    shots: CountOrRange
    episodes: int
    split: str
    per_episode: tuple[float, ...] = field(default=(), repr=False, compare=False)
    episodes_sha256: str = field(default="", repr=False, compare=False)
    episode_tasks: tuple[Any, ...] | None = field(default=None, repr=False, compare=False)

    @property
    @abstractmethod
    def selection_metric(self) -> float:
        """The value that model selection maximizes."""

    @abstractmethod
    def format_brief(self) -> str:
        """Format the score for a progress line."""

    @abstractmethod
    def to_metrics(self) -> dict[str, float]:
        """Return the validation fields of a metrics record."""

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """Return the score's JSON representation, without per-episode values."""

    def __sub__(self, other: Self) -> PairedDifference:
        # Pairing cancels episode difficulty, so this interval is narrower than either score's.
        if not self.per_episode or self.episodes_sha256 != other.episodes_sha256:
            raise UserError(
                "A paired difference requires two scores on the same episodes. Evaluate both "
                "models with the same options, on a split that neither was trained on."
            )
        differences = np.subtract(self.per_episode, other.per_episode)
        mean, ci95 = compute_mean_interval(differences, self.episode_tasks)
        return PairedDifference(mean, ci95, self.metric_name)


def summarize_counts(counts: Collection[int]) -> CountOrRange:
    """Return the single value in `counts`, or their minimum and maximum if they differ."""
    minimum = min(counts)
    maximum = max(counts)
    return minimum if minimum == maximum else (minimum, maximum)


def load_count(saved: int | Sequence[int]) -> CountOrRange:
    """Convert a count or a range from JSON, where a range is a list."""
    return saved if isinstance(saved, int) else summarize_counts(saved)


def format_count(count: CountOrRange) -> str:
    """Format a count as "5", or a range as "5-to-20"."""
    return f"{count[0]}-to-{count[1]}" if isinstance(count, tuple) else str(count)


def format_number(value: float) -> str:
    """Format `value` with at least four significant digits and no exponent."""
    return f"{value:,.{_count_decimals(value)}f}"


def format_estimate(mean: float, ci95: float) -> str:
    """Format `mean` ± `ci95` as `format_number` does, both with the same number of decimals."""
    decimals = _count_decimals(max(abs(mean), ci95))
    return f"{mean:,.{decimals}f} ± {ci95:,.{decimals}f}"


def _count_decimals(value: float) -> int:
    if value == 0 or not math.isfinite(value):
        return 0
    exponent = math.floor(math.log10(abs(value)))
    return max(0, _SIGNIFICANT_DIGITS - 1 - exponent)
