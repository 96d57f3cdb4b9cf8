"""Runs a model's network in this process. TensorFlow is loaded only when a call needs it."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, override

import numpy as np

from reptile.backend.device import Device, resolve_device
from reptile.config import Recipe
from reptile.data.encoder.quantized import QuantizedBlockCache
from reptile.data.input_spec import InputSpec
from reptile.modeling.model import Model
from reptile.modeling.predictor import EpisodeInputs, InferenceMode
from reptile.sampling.batches import make_support_batches
from reptile.system.arrays import AnyArray, Float32Array
from reptile.system.process import get_cpu_count, map_in_threads
from reptile.system.rng import RandomStream, create_rng

if TYPE_CHECKING:
    from reptile.backend.inference_graphs import InferenceGraphs

# Converting the encoder to LiteRT takes as long as running this many images in TensorFlow.
MIN_IMAGES_TO_CONVERT = 200


class LocalPredictor:
    """A thread-safe `Predictor` that runs the network in TensorFlow, in float32.

    Attributes:
        device: Where the network runs.
    """

    def __init__(
        self, recipe: Recipe, input_spec: InputSpec, thread_count: int, device: Device
    ) -> None:
        """Create a predictor for models of `recipe` and `input_spec`, on `thread_count` threads."""
        self.device = device
        self._recipe = recipe
        self._input_spec = input_spec
        self._thread_count = thread_count
        self._graphs_lock = threading.Lock()
        self._graphs: InferenceGraphs | None = None

    def compute_outputs(
        self, model: Model, inputs: AnyArray, support_inputs: AnyArray | None = None
    ) -> Float32Array:
        """Run the network on each example independently.

        Args:
            model: Supplies the weights.
            inputs: Preprocessed examples, shape (examples, ...).
            support_inputs: The support set, for `InferenceMode.SUPPORT_STATISTICS`.

        Returns:
            Unit embeddings, or the outputs of the head's layer, shape (examples, width).
        """
        with self._use_graphs() as graphs:
            return graphs.compute_outputs(model, inputs, support_inputs)

    def compute_candidate_outputs(self, model: Model, inputs: AnyArray) -> Float32Array:
        """Like `compute_outputs`, for weights that are used once and not worth optimizing for."""
        return self.compute_outputs(model, inputs)

    def adapt_to_support(
        self,
        model: Model,
        support_inputs: AnyArray,
        support_labels: AnyArray,
        episode_index: int = 0,
    ) -> Model:
        """Run the inner loop on a support set, for the model's `evaluation.inner_steps`.

        Args:
            model: The model to start from.
            support_inputs: Preprocessed examples, shape (examples, ...).
            support_labels: Class indices or regression targets, shape (examples,).
            episode_index: Seeds the order of the batches.

        Returns:
            The adapted model; or `model` itself, if it does not adapt or the set is empty.
        """
        if model.inference_mode is InferenceMode.EMBEDDING or not len(support_inputs):
            return model
        rng = create_rng(0, RandomStream.ADAPTATION, episode_index)
        batches = make_support_batches(support_inputs, support_labels, model.recipe, rng)
        with self._use_graphs() as graphs:
            return model.with_parameters(graphs.adapt_parameters(model, batches))

    def predict_episodes(
        self, model: Model, episodes: Sequence[EpisodeInputs]
    ) -> list[Float32Array]:
        """Adapt `model` to each episode, and return `Head.predict_queries` for each."""
        # Without an output layer, an episode's batches already run in parallel.
        thread_count = self._thread_count if model.recipe.network.has_output_layer else 1
        return map_in_threads(
            lambda episode: self._predict_episode(model, episode), episodes, thread_count
        )

    def _predict_episode(self, model: Model, episode: EpisodeInputs) -> Float32Array:
        model = self.adapt_to_support(
            model, episode.support_inputs, episode.support_labels, episode.episode_index
        )
        # A fine-tuned output layer already holds all that the head needs from the support set.
        is_fine_tuned = model.inference_mode is not InferenceMode.EMBEDDING
        skips_support = is_fine_tuned and model.recipe.network.has_output_layer
        support_count = 0 if skips_support else len(episode.support_inputs)
        inputs = np.concatenate([episode.support_inputs[:support_count], episode.query_inputs])
        if episode.transductive:
            outputs = self._compute_transductive_outputs(model, inputs)
        else:
            outputs = self.compute_outputs(model, inputs, episode.support_inputs)
        support_outputs, query_outputs = np.split(outputs, [support_count])
        return model.head.predict_queries(
            support_outputs, episode.support_labels, query_outputs, model.calibration
        )

    def _compute_transductive_outputs(self, model: Model, inputs: AnyArray) -> Float32Array:
        with self._use_graphs() as graphs:
            return graphs.compute_transductive_outputs(model, inputs)

    @contextmanager
    def _use_graphs(self) -> Iterator[InferenceGraphs]:
        from reptile.backend.inference_graphs import InferenceGraphs
        from reptile.backend.runtime import use_device

        with use_device(self.device):
            with self._graphs_lock:
                if self._graphs is None:
                    self._graphs = InferenceGraphs(
                        self._recipe, self._input_spec, self._thread_count
                    )
            yield self._graphs


class QuantizedPredictor(LocalPredictor):
    """Runs the pretrained encoder in int8 LiteRT, which needs no TensorFlow once it is cached."""

    def __init__(self, recipe: Recipe, input_spec: InputSpec, thread_count: int) -> None:
        """Create a predictor for models of `recipe` and `input_spec`, on `thread_count` threads."""
        super().__init__(recipe, input_spec, thread_count, "cpu")
        self._quantized_blocks = QuantizedBlockCache(thread_count)

    @override
    def compute_outputs(
        self, model: Model, inputs: AnyArray, support_inputs: AnyArray | None = None
    ) -> Float32Array:
        def convert_to_litert() -> bytes:
            with self._use_graphs() as graphs:
                return graphs.convert_to_litert(model)

        return self._quantized_blocks.run_blocks(
            model.parameters.weights, inputs, convert_to_litert
        )

    @override
    def compute_candidate_outputs(self, model: Model, inputs: AnyArray) -> Float32Array:
        if len(inputs) < MIN_IMAGES_TO_CONVERT:
            return super().compute_outputs(model, inputs)
        return self.compute_outputs(model, inputs)

    @override
    def _compute_transductive_outputs(self, model: Model, inputs: AnyArray) -> Float32Array:
        return self.compute_outputs(model, inputs)  # the encoder has no batch normalization


def create_predictor(
    model: Model, thread_count: int | None = None, device: Device | None = None
) -> LocalPredictor:
    """Create the fastest predictor for `model`, on `thread_count` threads or else on all CPUs."""
    thread_count = thread_count or get_cpu_count()
    return create_predictor_for(model.recipe, model.preprocessing, thread_count, device)


def create_predictor_for(
    recipe: Recipe, input_spec: InputSpec, thread_count: int, device: Device | None = None
) -> LocalPredictor:
    """Create the fastest predictor for a network.

    Args:
        recipe: The recipe of the models to run.
        input_spec: Their inputs.
        thread_count: Number of CPU threads.
        device: Default: the GPU, if this process has a usable one.

    Returns:
        A LiteRT predictor for the pretrained encoder on a CPU, and otherwise a TensorFlow one.
    """
    device = device or resolve_device("auto")
    if device == "cpu" and recipe.network.backbone == "encoder":
        return QuantizedPredictor(recipe, input_spec, thread_count)
    return LocalPredictor(recipe, input_spec, thread_count, device)
