"""A user-defined Keras layer, in a module that workers can import."""

import keras


@keras.saving.register_keras_serializable("tests")
class Double(keras.layers.Layer):
    def call(self, inputs):
        return 2 * inputs
