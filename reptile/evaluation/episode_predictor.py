"""Running a model on episodes, with each example embedded at most once."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from reptile.modeling.model import Model
from reptile.modeling.predictor import EpisodeInputs, InferenceMode, Predictor
from reptile.sampling.episode import EpisodeIndices
from reptile.sampling.episode_set import EpisodeSet
from reptile.sampling.loader import EpisodeLoader
from reptile.system.arrays import AnyArray, Float32Array, IndexArray, split_into_batches
from reptile.system.progress import ProgressCallback, ignore_progress

type Episodes = EpisodeLoader | EpisodeSet

_EPISODES_PER_BATCH = 100
_INPUT_BYTES_PER_BATCH = 1 << 27


class EpisodePredictor:
    """Predicts the queries of episodes that index one array of inputs.

    Attributes:
        model: The model to run. Embeddings are cached, so a replacement may differ only in its
            calibration.
    """

    def __init__(self, model: Model, predictor: Predictor, inputs: AnyArray) -> None:
        """Create a predictor with an empty embedding cache.

        Args:
            model: The model to run.
            predictor: Runs the model's network, locally or on workers.
            inputs: The examples that episodes index, shape (examples, *input shape).
        """
        self.model = model
        self._predictor = predictor
        self._inputs = inputs
        self._is_embedded = np.zeros(len(inputs), bool)
        self._embeddings = np.zeros((len(inputs), 0), np.float32)

    def predict_episodes(
        self,
        episodes: Episodes,
        *,
        transductive: bool = False,
        on_progress: ProgressCallback = ignore_progress,
    ) -> Iterator[tuple[EpisodeIndices, Float32Array]]:
        """Predict the queries of each episode.

        Args:
            episodes: A bounded loader or a fixed set, over this predictor's inputs.
            transductive: Whether an episode's queries share batch statistics.
            on_progress: Receives the number of completed episodes.

        Yields:
            Each episode with its predictions: logits of shape (queries, ways), or for regression
            the mean and standard deviation, shape (queries, 2).
        """
        uses_embeddings = self.model.inference_mode is InferenceMode.EMBEDDING and not transductive
        all_indices = range(len(episodes))
        for episode_indices in itertools.batched(all_indices, _EPISODES_PER_BATCH, strict=False):
            batch = [episodes.get_indices(index) for index in episode_indices]
            if uses_embeddings:
                batch_predictions = self._predict_from_embeddings(batch)
            else:
                batch_predictions = self._run_network(
                    batch, episode_indices, transductive=transductive
                )
            yield from zip(batch, batch_predictions, strict=True)
            on_progress(episode_indices[-1] + 1)

    def compute_embeddings(self, example_indices: IndexArray) -> Float32Array:
        """Embed examples, or look them up in the cache.

        Args:
            example_indices: Indices into the inputs, of any shape.

        Returns:
            Embeddings of shape (*example_indices.shape, embedding size).
        """
        self._fill_cache(example_indices.ravel())
        return self._embeddings[example_indices]

    def _predict_from_embeddings(self, batch: Sequence[EpisodeIndices]) -> list[Float32Array]:
        support_indices = [episode.support_indices for episode in batch]
        query_indices = [episode.query_indices for episode in batch]
        self._fill_cache(np.concatenate(support_indices + query_indices))
        head = self.model.head
        return [
            head.predict_queries(
                self._embeddings[episode.support_indices],
                episode.support_labels,
                self._embeddings[episode.query_indices],
                self.model.calibration,
            )
            for episode in batch
        ]

    def _run_network(
        self, batch: Sequence[EpisodeIndices], episode_indices: Sequence[int], *, transductive: bool
    ) -> list[Float32Array]:
        episode_inputs = [
            EpisodeInputs(
                support_inputs=self._inputs[episode.support_indices],
                support_labels=episode.support_labels,
                query_inputs=self._inputs[episode.query_indices],
                transductive=transductive,
                episode_index=episode_index,
            )
            for episode, episode_index in zip(batch, episode_indices, strict=True)
        ]
        return self._predictor.predict_episodes(self.model, episode_inputs)

    def _fill_cache(self, example_indices: IndexArray) -> None:
        missing_indices = np.unique(example_indices[~self._is_embedded[example_indices]])
        if not len(missing_indices):
            return
        batch_size = max(1, _INPUT_BYTES_PER_BATCH // self._inputs[0].nbytes)
        for batch_indices in split_into_batches(missing_indices, batch_size):
            embeddings = self._predictor.compute_outputs(self.model, self._inputs[batch_indices])
            if not self._embeddings.size:
                # Zeroed pages take no memory until they are written.
                self._embeddings = np.zeros((len(self._inputs), embeddings.shape[1]), np.float32)
            self._embeddings[batch_indices] = embeddings
            self._is_embedded[batch_indices] = True
