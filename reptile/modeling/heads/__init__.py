"""Heads: the test-time rules that predict queries from the network's outputs and a support set."""

from reptile.config import Recipe
from reptile.errors import UserError
from reptile.modeling.heads.base import ClassificationHead, Head, LinearReadout, RegressionHead
from reptile.modeling.heads.gaussian_process import GaussianProcessHead
from reptile.modeling.heads.output_layer import LinearHead, ScalarHead
from reptile.modeling.heads.prototype import PrototypeHead
from reptile.modeling.heads.ridge import RidgeHead

__all__ = [
    "ClassificationHead",
    "Head",
    "LinearReadout",
    "RegressionHead",
    "create_classification_head",
    "create_head",
]

HEADS: dict[str, type[Head]] = {
    "prototype": PrototypeHead,
    "ridge": RidgeHead,
    "linear": LinearHead,
    "process": GaussianProcessHead,
    "value": ScalarHead,
}


def create_head(recipe: Recipe) -> Head:
    """Create the head that `recipe.network.head` names."""
    return HEADS[recipe.network.head](recipe.network, recipe.task)


def create_classification_head(recipe: Recipe) -> ClassificationHead:
    """Create the head of `recipe`, for an operation that needs classes.

    Raises:
        UserError: If it is a regression head.
    """
    head = create_head(recipe)
    if not isinstance(head, ClassificationHead):
        raise UserError(
            f'This model or recipe (network.head = "{recipe.network.head}") predicts a number '
            "from a table, and has no classes.\n"
            "Train it with --task and --target; use it with `reptile predict` or reptile.Regressor."
        )
    return head
