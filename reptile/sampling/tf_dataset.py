"""Adapter from NumPy generators to `tf.data`."""

from collections.abc import Callable, Iterator

import tensorflow as tf

from reptile.system.arrays import AnyArray


def create_tf_dataset(
    generate_elements: Callable[[], Iterator[dict[str, AnyArray]]],
    template: dict[str, AnyArray],
    element_count: int | None,
    *,
    is_ragged: bool,
) -> tf.data.Dataset:
    """Wrap a generator of dictionaries of arrays.

    Args:
        generate_elements: Returns a new iterator over the elements.
        template: An element with the keys, shapes and dtypes of all others.
        element_count: The dataset's cardinality, or None if it is infinite.
        is_ragged: Whether the length of the first axis varies between elements.

    Returns:
        A dataset of dictionaries of tensors.
    """
    signature = {
        name: tf.TensorSpec(
            (None if is_ragged else len(array), *array.shape[1:]),
            tf.string if array.dtype.kind in "SUT" else array.dtype,
        )
        for name, array in template.items()
    }
    dataset = tf.data.Dataset.from_generator(generate_elements, output_signature=signature)
    cardinality = tf.data.INFINITE_CARDINALITY if element_count is None else element_count
    return dataset.apply(tf.data.experimental.assert_cardinality(cardinality))
