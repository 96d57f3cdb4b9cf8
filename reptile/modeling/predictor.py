"""The interface through which evaluation and inference run a model's network."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import TYPE_CHECKING, NamedTuple, Protocol

from reptile.config import Recipe
from reptile.system.arrays import AnyArray, Float32Array

if TYPE_CHECKING:
    from reptile.modeling.model import Model


class InferenceMode(Enum):
    """How a model uses the support set at test time."""

    EMBEDDING = auto()
    """Only the head sees it, so an example's output is the same in every episode."""

    FINE_TUNING = auto()
    """The inner loop adapts the network to it, for `evaluation.inner_steps` steps."""

    SUPPORT_STATISTICS = auto()
    """As FINE_TUNING, and batch normalization needs it in the batch of each query."""

    @classmethod
    def from_recipe(cls, recipe: Recipe) -> InferenceMode:
        """Return the mode of a model that was trained with `recipe`."""
        if recipe.network.uses_batch_statistics:
            return cls.SUPPORT_STATISTICS
        return cls.FINE_TUNING if recipe.evaluation.inner_steps else cls.EMBEDDING


class EpisodeInputs(NamedTuple):
    """An episode that the network must see as a whole, to adapt or to share batch statistics.

    Attributes:
        support_inputs: Shape (examples, ...).
        support_labels: Class indices or regression targets, shape (examples,).
        query_inputs: Shape (queries, ...).
        transductive: Whether the queries share batch statistics.
        episode_index: Seeds the order of the inner loop's batches.
    """

    support_inputs: AnyArray
    support_labels: AnyArray
    query_inputs: AnyArray
    transductive: bool = False
    episode_index: int = 0


class Predictor(Protocol):
    """Runs one network architecture, in this process or on Ray workers.

    Each call takes the model, which may differ between calls in its weights, calibration and
    number of views.
    """

    def compute_outputs(self, model: Model, inputs: AnyArray) -> Float32Array:
        """Run the network on each example independently.

        Args:
            model: Supplies the weights.
            inputs: Preprocessed examples, shape (examples, ...).

        Returns:
            Unit embeddings, or the outputs of the head's layer, shape (examples, width).
        """

    def predict_episodes(
        self, model: Model, episodes: Sequence[EpisodeInputs]
    ) -> list[Float32Array]:
        """Adapt `model` to each episode, and return `Head.predict_queries` for each."""
