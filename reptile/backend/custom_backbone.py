"""A user's Keras backbone, serialized as JSON that recipes, workers and model files can carry."""

import hashlib
import json
import random
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np

from reptile.algorithm.meta_optimizer import Parameters
from reptile.backend.layer_factory import Tensor
from reptile.backend.runtime import keras
from reptile.backend.stateless_network import read_parameters
from reptile.errors import UserError
from reptile.system.arrays import Float32Array

_LAYER_NAME_KEYS = ("name", "keras_history", "input_layers", "output_layers")


class BackboneWeights(NamedTuple):
    """The weights of a built backbone.

    Attributes:
        weights: The trainable variables, flattened.
        statistics: The frozen variables and running statistics, flattened.
        sha256: Their hash. None if they are freshly initialized, and so differ between runs of
            a script.
    """

    weights: Float32Array
    statistics: Float32Array
    sha256: str | None

    @classmethod
    def from_backbone(cls, backbone: keras.Model) -> Self:
        """Read the weights of a built `backbone`.

        Raises:
            UserError: If it has no trainable variable.
        """
        if not backbone.trainable_variables:
            raise UserError("Every layer of the backbone is frozen. Leave at least one trainable.")
        weights, statistics, _ = read_parameters(backbone)
        # Initializers fill each bias and norm vector with one value, which any training changes.
        vectors = [variable.numpy() for variable in backbone.weights if variable.ndim == 1]
        is_untrained = vectors and not any(np.ptp(vector) for vector in vectors)
        digest = hashlib.sha256(weights.tobytes() + statistics.tobytes()).hexdigest()
        return cls(weights, statistics, None if is_untrained else digest)

    def insert_into(self, parameters: Parameters) -> Parameters:
        """Replace the backbone's part of `parameters`. A head's layer follows it, and is kept."""
        weights = np.concatenate([self.weights, parameters.weights[len(self.weights) :]])
        return parameters._replace(weights=weights, statistics=self.statistics)


def serialize_backbone(backbone: keras.Model) -> dict[str, str]:
    """Return the recipe settings that describe the architecture of `backbone`.

    Raises:
        UserError: If `backbone` is not a Keras model or layer.
    """
    if not isinstance(backbone, keras.Layer):
        raise UserError(f"backbone must be a Keras model; got {type(backbone).__name__}.")
    config = keras.saving.serialize_keras_object(backbone)
    # Keras numbers layers by how many exist so far, but a resumed run needs the same JSON.
    canonical_names: dict[str, str] = {}
    for node in _iterate_dictionaries(config):
        node.pop("shared_object_id", None)
        if _is_named_layer(node):
            canonical_names.setdefault(node["config"]["name"], f"layer{len(canonical_names)}")
    architecture = json.dumps(_rename_layers(config, canonical_names), sort_keys=True)
    return {"network.backbone": "custom", "network.custom": architecture}


def find_custom_layer_modules(architecture: str) -> tuple[str, ...]:
    """Return the modules that a worker must import to rebuild `architecture`.

    They come from this process's Keras registry, so a file cannot name a module to import.

    Raises:
        UserError: If a layer is defined in the running script.
    """
    nodes = _iterate_dictionaries(json.loads(architecture))
    registered_names = (node.get("registered_name") or "" for node in nodes)
    layer_classes = filter(None, map(keras.saving.get_registered_object, registered_names))
    modules = {layer_class.__module__ for layer_class in layer_classes}
    if "__main__" in modules:
        raise UserError("Workers cannot import custom layers from a script. Move them to a module.")
    return tuple(sorted(modules))


def apply_custom_backbone(inputs: Tensor, architecture: str, seed: int) -> Tensor:
    """Rebuild a backbone and apply it.

    Args:
        inputs: The network's symbolic input.
        architecture: The JSON from `serialize_backbone`.
        seed: Seeds the initializers that have no seed of their own.

    Raises:
        UserError: If the backbone cannot be rebuilt, or does not accept the inputs.
    """
    # Unseeded initializers draw from Python's global generator, which belongs to the user.
    original_state = random.getstate()
    random.seed(seed)
    try:
        return _call_backbone(_deserialize_backbone(architecture), inputs)
    finally:
        random.setstate(original_state)


def _deserialize_backbone(architecture: str) -> keras.Layer:
    try:  # safe mode rejects lambdas, and imports nothing but Keras
        return keras.saving.deserialize_keras_object(json.loads(architecture), safe_mode=True)
    except (TypeError, ValueError) as error:
        raise UserError(
            f"Cannot rebuild the custom backbone: {str(error).splitlines()[0][:200]} "
            "Custom layers must be registered with keras.saving.register_keras_serializable, "
            "in a module that has been imported."
        ) from error


def _call_backbone(backbone: keras.Layer, inputs: Tensor) -> Tensor:
    try:
        return backbone(inputs)
    except (TypeError, ValueError, RuntimeError) as error:
        lines = re.sub(r"\x1b\[\d+m", "", str(error)).splitlines()  # without terminal styles
        reason = next((line for line in lines if line and "Exception encountered" not in line), "")
        raise UserError(
            f"The backbone does not accept inputs of shape {inputs.shape[1:]}: {reason[:250]}"
        ) from error


def _is_named_layer(node: dict[str, Any]) -> bool:
    is_layer = "class_name" in node and "DTypePolicy" not in node["class_name"]
    return is_layer and isinstance(node["config"], dict) and "name" in node["config"]


def _iterate_dictionaries(node: Any) -> Iterator[dict[str, Any]]:
    if isinstance(node, dict):
        yield node
        node = list(node.values())
    if isinstance(node, list | tuple):
        for child in node:
            yield from _iterate_dictionaries(child)


def _rename_layers(node: Any, new_names: dict[str, str], parent_key: str = "") -> Any:
    if isinstance(node, dict):
        return {key: _rename_layers(value, new_names, key) for key, value in node.items()}
    if isinstance(node, list | tuple):
        return [_rename_layers(value, new_names, parent_key) for value in node]
    if isinstance(node, str) and parent_key in _LAYER_NAME_KEYS:
        return new_names.get(node, node)
    return node
