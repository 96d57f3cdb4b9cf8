"""Assembles a backbone and a head's output layer into a Keras model, to train or to deploy."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import count

from reptile.backend.backbones import BACKBONES
from reptile.backend.layer_factory import LayerFactory, Tensor
from reptile.backend.layers import (
    CpuIm2ColConv2D,
    CustomGradientBatchNorm,
    CustomGradientMaxPool,
    FusedBatchNorm,
    Im2ColConv2D,
    WinogradConv2D,
)
from reptile.backend.objectives import create_objective
from reptile.backend.runtime import has_native_bfloat16, is_gpu_visible, keras
from reptile.config import REGRESSION_BACKBONES, NetworkConfig, Recipe
from reptile.data.input_spec import InputSpec


def is_xla_faster(config: NetworkConfig) -> bool:
    """Return whether the network is small enough to spend its time between kernels."""
    return config.backbone in ("paper", "tutorial", "mlp", "gated", "plain")


def build_training_network(recipe: Recipe, input_shape: tuple[int, ...]) -> keras.Model:
    """Build the network from the layers that adapt to one task fastest on this device.

    Args:
        recipe: Defines the network and seeds its weights.
        input_shape: Shape of one example.

    Returns:
        A model from float inputs to float32 embeddings, or to the outputs of the head's layer.
    """
    config = recipe.network
    factory = _create_factory(recipe.seed, _choose_dtype(config))
    if is_gpu_visible() or config.backbone in ("mlp", *REGRESSION_BACKBONES):
        return _build_network(recipe, input_shape, factory)
    if is_xla_faster(config):
        factory = replace(
            factory, conv_class=CpuIm2ColConv2D, batch_norm_class=CustomGradientBatchNorm
        )
    else:
        factory = replace(
            factory,
            conv_class=WinogradConv2D,
            batch_norm_class=FusedBatchNorm,
            max_pool_class=CustomGradientMaxPool,
        )
    return _build_network(recipe, input_shape, factory)


def build_vectorizable_network(recipe: Recipe, input_shape: tuple[int, ...]) -> keras.Model:
    """Like `build_training_network`, from layers that `tf.vectorized_map` can batch over tasks."""
    factory = replace(
        _create_factory(recipe.seed, _choose_dtype(recipe.network)),
        conv_class=Im2ColConv2D,
        batch_norm_class=CustomGradientBatchNorm,
        max_pool_class=CustomGradientMaxPool,
    )
    return _build_network(recipe, input_shape, factory)


def build_portable_network(recipe: Recipe, input_shape: tuple[int, ...]) -> keras.Model:
    """Like `build_training_network`, in float32 and Keras's built-in layers, to run anywhere."""
    return _build_network(recipe, input_shape, _create_factory(recipe.seed, "float32"))


def build_inference_network(recipe: Recipe, input_spec: InputSpec) -> keras.Model:
    """Build the portable network with input scaling and test-time augmentation.

    Args:
        recipe: Defines the network, and the number of views.
        input_spec: Describes the inputs. Pixels range from 0 to 255.

    Returns:
        A model with the training network's variables. It gives the outputs of the head's layer,
        or one unit embedding for all views of an example.
    """
    network = build_portable_network(recipe, input_spec.shape)
    inputs = keras.Input(input_spec.shape, name="inputs")
    views = [keras.layers.Rescaling(1 / 255)(inputs) if input_spec.dtype == "uint8" else inputs]
    if recipe.network.has_output_layer:
        return keras.Model(inputs, network(views[0]))
    # Test-time augmentation: each transform doubles the number of views.
    transforms = (
        partial(keras.ops.flip, axis=2),
        partial(keras.ops.flip, axis=1),
        keras.layers.Permute((2, 1, 3)),
    )
    for transform in transforms:
        if len(views) < recipe.evaluation.views:
            views += [transform(view) for view in views]
    embeddings = keras.ops.concatenate([network(view) for view in views], axis=1)
    return keras.Model(inputs, keras.layers.UnitNormalization()(embeddings))


@contextmanager
def use_batch_statistics(network: keras.Model) -> Iterator[None]:
    """Put only the batch normalization layers of `network` in training mode, within the block."""

    def call_in_training_mode(call: Callable[..., Tensor], inputs: Tensor, **_: object) -> Tensor:
        return call(inputs, training=True)

    layers = [
        layer
        for layer in network._flatten_layers()
        if isinstance(layer, keras.layers.BatchNormalization)
    ]
    for layer in layers:
        layer.call = partial(call_in_training_mode, layer.call)
    try:
        yield
    finally:
        for layer in layers:
            del layer.call


def _choose_dtype(config: NetworkConfig) -> str:
    is_compute_bound = config.backbone in ("resnet", "encoder")
    use_bfloat16 = is_compute_bound and config.precision == "auto" and has_native_bfloat16()
    return "mixed_bfloat16" if use_bfloat16 else "float32"


def _create_factory(seed: int, dtype: str) -> LayerFactory:
    return LayerFactory((layer_seed % 2**31 for layer_seed in count(1000 * seed)), dtype=dtype)


def _build_network(
    recipe: Recipe, input_shape: tuple[int, ...], factory: LayerFactory
) -> keras.Model:
    config = recipe.network
    has_variable_length = config.backbone == "encoder"  # a training step drops some tokens
    inputs = keras.Input((None, *input_shape[1:]) if has_variable_length else input_shape)
    features = BACKBONES[config.backbone](inputs, config, factory)
    features = keras.layers.Flatten(dtype="float32")(features)
    outputs = create_objective(recipe).apply_output_layer(inputs, features, factory)
    return keras.Model(inputs, outputs, name=f"{config.backbone}_network")
