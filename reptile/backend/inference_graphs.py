"""The TensorFlow functions that run and fine-tune a network at test time, in float32."""

import threading
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import numpy as np

from reptile.algorithm.meta_optimizer import Parameters
from reptile.backend.augmentation import convert_to_float
from reptile.backend.inner_loop import InnerLoop
from reptile.backend.litert import convert_to_litert
from reptile.backend.network_builder import (
    build_inference_network,
    is_xla_faster,
    use_batch_statistics,
)
from reptile.backend.runtime import disable_tf32, is_gpu_visible, tf, use_device
from reptile.backend.stateless_network import StatelessNetwork, assign_parameters
from reptile.config import Recipe
from reptile.data.input_spec import InputSpec
from reptile.modeling.model import Model
from reptile.modeling.predictor import InferenceMode
from reptile.sampling.batches import InnerLoopBatches
from reptile.system.arrays import AnyArray, Float32Array, split_into_batches
from reptile.system.process import map_in_threads

# Input values in a batch. On a CPU its activations should fit the cache; a GPU needs more work.
CPU_VALUES_PER_BATCH = 50_000
GPU_VALUES_PER_BATCH = 4_000_000
QUERY_BATCH_SIZE = 128  # for a fine-tuned output layer
# On AVX2 processors, oneDNN convolves a batch of one with a reference kernel, 70 times slower.
MIN_BATCH_SIZE = 2


class InferenceGraphs:
    """Builds each function on first use. Weights are arguments, so threads can share them."""

    def __init__(self, recipe: Recipe, input_spec: InputSpec, thread_count: int) -> None:
        """Prepare to run models of `recipe` and `input_spec`, on `thread_count` threads."""
        network = recipe.network.model_copy(update={"precision": "float32"})
        self._recipe = recipe.model_copy(update={"network": network})
        self._input_spec = input_spec
        self._thread_count = thread_count
        self._build_lock = threading.Lock()
        self._inner_loop: InnerLoop | None = None
        self._forward_functions: dict[tuple[int, bool], Callable[..., tf.Tensor]] = {}
        compile_function = partial(tf.function, jit_compile=is_xla_faster(network), autograph=False)
        self._run_inner_loop = compile_function(_run_inner_loop)
        self._run_fine_tuned = compile_function(_run_fine_tuned)

    @disable_tf32()
    def adapt_parameters(self, model: Model, batches: InnerLoopBatches) -> Parameters:
        """Return the parameters of `model` after one inner step on each of `batches`."""
        optimizer_step = np.asarray(model.step * model.recipe.inner.steps, np.float32)
        tensors = self._run_inner_loop(
            self._get_inner_loop(), model.parameters, optimizer_step, batches
        )
        return Parameters(*map(np.asarray, tensors))

    @disable_tf32()
    def compute_outputs(
        self, model: Model, inputs: AnyArray, support_inputs: AnyArray | None
    ) -> Float32Array:
        """Run the network on each example independently, as `LocalPredictor` describes."""
        if _has_fine_tuned_output_layer(model):
            if model.inference_mode is not InferenceMode.SUPPORT_STATISTICS:
                support_inputs = None
            run_batch = partial(
                self._run_fine_tuned,
                self._get_inner_loop(),
                model.parameters,
                support=support_inputs,
            )
            batches = split_into_batches(inputs, QUERY_BATCH_SIZE)
            return np.concatenate([_run_padded(run_batch, batch) for batch in batches])
        values_per_batch = GPU_VALUES_PER_BATCH if is_gpu_visible() else CPU_VALUES_PER_BATCH
        batch_size = max(MIN_BATCH_SIZE, values_per_batch // inputs[0].size)
        return self._run_batches(model, split_into_batches(inputs, batch_size), transductive=False)

    @disable_tf32()
    def compute_transductive_outputs(self, model: Model, inputs: AnyArray) -> Float32Array:
        """Run the network on one batch, with that batch's own normalization statistics."""
        if not _has_fine_tuned_output_layer(model):
            return self._run_batches(model, [inputs], transductive=True)
        outputs = self._run_fine_tuned(
            self._get_inner_loop(), model.parameters, inputs, None, transductive=True
        )
        return np.asarray(outputs)

    def convert_to_litert(self, model: Model) -> bytes:
        """Return the network of `model` as an int8-quantized LiteRT file."""
        with self._build_lock:
            network = build_inference_network(model.recipe, self._input_spec)
            assign_parameters(network, model.parameters)
            return convert_to_litert(network, quantize=True)

    def _run_batches(
        self, model: Model, batches: list[AnyArray], *, transductive: bool
    ) -> Float32Array:
        run_forward = self._get_forward_function(model.recipe, transductive=transductive)
        weights = tf.convert_to_tensor(model.parameters.weights)
        statistics = tf.convert_to_tensor(model.parameters.statistics)
        device = "gpu" if is_gpu_visible() else "cpu"

        def run_batch(batch: AnyArray) -> Float32Array:
            with use_device(device):  # a new thread does not inherit the caller's placement
                inputs = batch.astype(np.float32)
                return _run_padded(partial(run_forward, weights, statistics), inputs)

        return np.concatenate(map_in_threads(run_batch, batches, self._thread_count))

    def _get_forward_function(
        self, recipe: Recipe, *, transductive: bool
    ) -> Callable[..., tf.Tensor]:
        key = (recipe.evaluation.views, transductive)
        with self._build_lock:
            if key not in self._forward_functions:
                function = _trace_forward(recipe, self._input_spec, transductive=transductive)
                self._forward_functions[key] = function
            return self._forward_functions[key]

    def _get_inner_loop(self) -> InnerLoop:
        with self._build_lock:
            if self._inner_loop is None:
                self._inner_loop = InnerLoop(self._recipe, self._input_spec.shape)
            return self._inner_loop


def _run_padded(run_batch: Callable[[AnyArray], tf.Tensor], batch: AnyArray) -> Float32Array:
    """Repeat a lone example up to MIN_BATCH_SIZE, which leaves batch statistics unchanged."""
    padded = batch.repeat(MIN_BATCH_SIZE, 0) if len(batch) == 1 else batch
    return np.asarray(run_batch(padded))[: len(batch)]


def _has_fine_tuned_output_layer(model: Model) -> bool:
    """Such a network runs in its training layers, which XLA compiles along with the inner loop."""
    is_fine_tuned = model.inference_mode is not InferenceMode.EMBEDDING
    return is_fine_tuned and model.recipe.network.has_output_layer


def _trace_forward(
    recipe: Recipe, input_spec: InputSpec, *, transductive: bool
) -> Callable[..., tf.Tensor]:
    """Return a function of (weights, statistics, inputs) that accepts any batch size."""
    network = StatelessNetwork(build_inference_network(recipe, input_spec))

    def run_forward(weights: tf.Tensor, statistics: tf.Tensor, inputs: tf.Tensor) -> tf.Tensor:
        parameters = network.unflatten_parameters(Parameters(weights, statistics, tf.zeros(0)))
        with use_batch_statistics(network.model) if transductive else nullcontext():
            return network.run_forward(parameters, inputs, training=False)[0]

    vector = tf.TensorSpec([None])
    signature = [vector, vector, tf.TensorSpec((None, *input_spec.shape))]
    return tf.function(run_forward, signature, autograph=False)  # type: ignore[no-any-return]


def _run_inner_loop(
    inner_loop: InnerLoop,
    parameters: Parameters,
    optimizer_step: tf.Tensor,
    batches: InnerLoopBatches,
) -> Parameters:
    initial = inner_loop.network.unflatten_parameters(parameters)
    return inner_loop.adapt_parameters(initial, optimizer_step, batches).final.flatten()


def _run_fine_tuned(
    inner_loop: InnerLoop,
    parameters: Parameters,
    queries: tf.Tensor,
    support: tf.Tensor | None,
    *,
    transductive: bool = False,
) -> tf.Tensor:
    network = inner_loop.network
    run_forward = partial(network.run_forward, network.unflatten_parameters(parameters))
    queries = convert_to_float(queries)
    if support is None:
        with use_batch_statistics(network.model) if transductive else nullcontext():
            return run_forward(queries, training=False)[0]
    support = convert_to_float(support)

    def run_beside_support(query: tf.Tensor) -> tf.Tensor:
        """The paper's protocol: a query shares batch statistics with the support set alone."""
        outputs, _ = run_forward(tf.concat([support, query[None]], 0), training=True)
        return outputs[-1]

    return tf.map_fn(run_beside_support, queries, parallel_iterations=1)
