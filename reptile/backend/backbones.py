"""The built-in backbones. Each maps a symbolic input to features of any shape."""

import math
from collections.abc import Callable

from reptile.backend.custom_backbone import apply_custom_backbone
from reptile.backend.dinov2 import apply_trainable_blocks
from reptile.backend.layer_factory import LayerFactory, Tensor
from reptile.backend.layers import FeatureScale
from reptile.backend.runtime import keras
from reptile.config import Backbone, NetworkConfig


def _apply_paper_convnet(x: Tensor, config: NetworkConfig, factory: LayerFactory) -> Tensor:
    """The Omniglot network of Nichol, Achiam and Schulman. Batch norm would cancel a bias."""
    for width in config.widths:
        x = factory.apply_conv(x, width, stride=2)
        x = factory.apply_relu(factory.apply_batch_norm(x))
    return x


def _apply_tutorial_convnet(x: Tensor, config: NetworkConfig, factory: LayerFactory) -> Tensor:
    """The network of the Keras Reptile tutorial."""
    for width in config.widths:
        x = factory.apply_conv(x, width, stride=2, use_bias=True)
        x = factory.apply_batch_norm(factory.apply_relu(x))
    return keras.layers.GlobalAveragePooling2D(dtype=factory.dtype)(x)


def _apply_resnet(x: Tensor, config: NetworkConfig, factory: LayerFactory) -> Tensor:
    """Each width is a stage that halves the image. All but the stem add residual layers."""
    stem_width, *stage_widths = config.widths
    if config.stem == "fixed":
        x = factory.apply_gabor_conv(x, stem_width)
    elif config.stem == "strided":
        x = factory.apply_batch_norm(factory.apply_conv(x, stem_width, kernel_size=5, stride=2))
    else:
        x = factory.apply_batch_norm(factory.apply_max_pool(factory.apply_conv(x, stem_width)))
    for width in stage_widths:
        x = factory.apply_conv(factory.apply_relu(x), width)
        x = factory.apply_batch_norm(factory.apply_max_pool(x))  # on a quarter of the pixels
        for _ in range(config.depth):
            residual = factory.apply_batch_norm(factory.apply_conv(factory.apply_relu(x), width))
            x = keras.layers.Add(dtype=factory.dtype)([x, residual])
    # The embedding keeps a coarse grid, because a stroke's position helps identify a character.
    pool_size = math.ceil(x.shape[1] / config.grid)
    if pool_size == 1:
        return x
    return keras.layers.AveragePooling2D(pool_size, padding="same", dtype=factory.dtype)(x)


def _apply_mlp(x: Tensor, config: NetworkConfig, factory: LayerFactory) -> Tensor:
    *hidden_widths, output_width = config.widths
    x = factory.apply_batch_norm(keras.layers.Flatten()(x))  # features may have any scale
    for width in hidden_widths:
        x = factory.apply_relu(factory.apply_batch_norm(factory.apply_dense(x, width)))
    return factory.apply_dense(x, output_width)


def _apply_gated_mlp(x: Tensor, config: NetworkConfig, factory: LayerFactory) -> Tensor:
    """Has no batch norm, which would remove whatever all of a task's rows have in common."""
    x = FeatureScale(1.0)(x)  # one weight can switch off an irrelevant feature
    for width in config.widths:
        x = keras.layers.Activation("silu")(factory.apply_dense(x, width))
    return x


def _apply_tanh_mlp(x: Tensor, config: NetworkConfig, factory: LayerFactory) -> Tensor:
    """The paper's regression network, whose bounded activations keep plain SGD stable."""
    x = keras.layers.Rescaling(3.0)(x)  # on standardized inputs, tanh would be nearly linear
    for width in config.widths:
        x = keras.layers.Activation("tanh")(factory.apply_dense(x, width))
    return x


def _apply_encoder(x: Tensor, config: NetworkConfig, factory: LayerFactory) -> Tensor:
    return apply_trainable_blocks(x, factory.dtype)


def _apply_custom(x: Tensor, config: NetworkConfig, factory: LayerFactory) -> Tensor:
    assert config.custom is not None
    return apply_custom_backbone(x, config.custom, seed=next(factory.seeds))


BACKBONES: dict[Backbone, Callable[[Tensor, NetworkConfig, LayerFactory], Tensor]] = {
    "paper": _apply_paper_convnet,
    "tutorial": _apply_tutorial_convnet,
    "resnet": _apply_resnet,
    "mlp": _apply_mlp,
    "gated": _apply_gated_mlp,
    "plain": _apply_tanh_mlp,
    "encoder": _apply_encoder,
    "custom": _apply_custom,
}
