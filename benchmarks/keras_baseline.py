"""Time a model's meta-step as a plain Keras loop, and print the milliseconds.

The loop neither samples nor augments its inputs, which biases the comparison in its favor.
Without a model, print the recipe settings of a custom backbone as JSON.
"""

import argparse
import json
import statistics
import timeit

import keras
import numpy as np
import tensorflow as tf

from reptile import Model
from reptile.backend.custom_backbone import serialize_backbone
from reptile.backend.network_builder import build_portable_network
from reptile.backend.objectives import create_objective


def measure_step_ms(model: Model) -> float:
    """Return the median time of a meta-step of `model`'s recipe, in milliseconds."""
    recipe = model.recipe
    input_shape = model.preprocessing.shape
    network = build_portable_network(recipe, input_shape)
    objective = create_objective(recipe)
    variables = network.trainable_variables
    optimizer = keras.optimizers.Adam(1e-3, beta_1=0.0)
    optimizer.build(variables)
    labels = tf.constant(np.arange(recipe.task.ways).repeat(recipe.task.shots))
    inputs = tf.random.uniform((len(labels), *input_shape))

    @tf.function
    def run_inner_step() -> None:
        with tf.GradientTape() as tape:
            loss = objective.compute_loss(network(inputs, training=True), labels)
        optimizer.apply(tape.gradient(loss, variables), variables)

    def run_meta_step() -> None:
        initial_weights = network.get_weights()
        task_weights = []
        for _ in range(recipe.meta.batch_size):
            for _ in range(recipe.inner.steps):
                run_inner_step()
            task_weights.append(network.get_weights())
            network.set_weights(initial_weights)
        by_variable = zip(initial_weights, *task_weights, strict=True)
        network.set_weights([(start + np.mean(ends, 0)) / 2 for start, *ends in by_variable])

    run_inner_step()  # traces the function
    times = timeit.repeat(run_meta_step, number=1, repeat=max(3, model.step // 2))
    return 1000 * statistics.median(times)


def build_custom_backbone() -> keras.Model:
    """Build a typical three-block convolutional backbone from Keras's built-in layers."""
    layers = []
    for width in (16, 32, 64):
        layers += [
            keras.layers.Conv2D(width, 3, padding="same"),
            keras.layers.BatchNormalization(),
            keras.layers.ReLU(),
            keras.layers.MaxPooling2D(),
        ]
    return keras.Sequential(layers)


def main() -> None:
    """Print the step time, or the custom backbone's settings."""
    parser = argparse.ArgumentParser("python -m benchmarks.keras_baseline", description=__doc__)
    parser.add_argument("model", nargs="?", help="a model file or run directory")
    arguments = parser.parse_args()
    if arguments.model:
        print(measure_step_ms(Model.load(arguments.model)))
    else:
        print(json.dumps(serialize_backbone(build_custom_backbone())))


if __name__ == "__main__":
    main()
