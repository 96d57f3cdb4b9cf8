"""The encoder's frozen blocks in TensorFlow, for batches of photographs on a GPU."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import batched
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reptile.backend.dinov2 import build_frozen_blocks
from reptile.backend.runtime import tf
from reptile.data.preprocessors import PreprocessedExample
from reptile.errors import UserError

# Every batch is padded to this size, so that a photograph's tokens do not depend on the others.
BATCH_SIZE = 32


def encode_deferred_examples(results: Iterable[Any]) -> Iterator[Any]:
    """Complete the results of an `EncoderPreprocessor` that has `defers_encoding` set.

    Args:
        results: Results of one `load_*` method, or errors, which are passed through.

    Yields:
        Each result, with tokens in place of its pixels.
    """
    for batch in batched(results, BATCH_SIZE, strict=False):
        examples = [result for result in batch if not isinstance(result, UserError)]
        pixels = [getattr(example, _get_token_field(example)) for example in examples]
        tokens = iter(_encode_batch(np.array(pixels)) if pixels else ())
        for result in batch:
            if isinstance(result, UserError):
                yield result
            else:
                yield result._replace(**{_get_token_field(result): next(tokens)})


def _get_token_field(example: object) -> str:
    return "tokens" if isinstance(example, PreprocessedExample) else "network_input"


def _encode_batch(pixels: NDArray[np.uint8]) -> NDArray[np.float16]:
    padded = np.zeros((BATCH_SIZE, *pixels.shape[1:]), np.uint8)
    padded[: len(pixels)] = pixels
    return np.asarray(_get_encode_function()(padded))[: len(pixels)]


@cache
def _get_encode_function() -> Callable[[NDArray[np.uint8]], tf.Tensor]:
    frozen_blocks = build_frozen_blocks()

    def encode_pixels(pixels: tf.Tensor) -> tf.Tensor:
        # Both casts run on the device, so the transfers carry the narrow types.
        return tf.cast(frozen_blocks(tf.cast(pixels, tf.float32), training=False), tf.float16)

    return tf.function(encode_pixels, autograph=False)  # type: ignore[no-any-return]
