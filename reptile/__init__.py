"""Few-shot learning with batched Reptile. Each public name is imported on first use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from reptile.system.log import install_log_handler as _install_log_handler

if TYPE_CHECKING:
    from reptile.data.store import Store as Store
    from reptile.distributed.cluster import local_ray as local_ray
    from reptile.errors import RunError as RunError
    from reptile.errors import UserError as UserError
    from reptile.evaluation.evaluate import evaluate as evaluate
    from reptile.inference.check import check as check
    from reptile.inference.classifier import Classifier as Classifier
    from reptile.inference.regressor import Regressor as Regressor
    from reptile.modeling.model import Model as Model
    from reptile.sampling.episode import Episode as Episode
    from reptile.sampling.episode_set import EpisodeSet as EpisodeSet
    from reptile.sampling.loader import EpisodeLoader as EpisodeLoader
    from reptile.stages.build import build as build
    from reptile.training.learner import Learner as Learner
    from reptile.training.trainer import train as train

__version__ = "0.3.0"

_MODULES_BY_NAME = {
    "Classifier": "inference.classifier",
    "Episode": "sampling.episode",
    "EpisodeLoader": "sampling.loader",
    "EpisodeSet": "sampling.episode_set",
    "Learner": "training.learner",
    "Model": "modeling.model",
    "Regressor": "inference.regressor",
    "RunError": "errors",
    "Store": "data.store",
    "UserError": "errors",
    "build": "stages.build",
    "check": "inference.check",
    "evaluate": "evaluation.evaluate",
    "local_ray": "distributed.cluster",
    "train": "training.trainer",
}

_install_log_handler()


def __getattr__(name: str) -> Any:
    if name not in _MODULES_BY_NAME:
        raise AttributeError(f"module 'reptile' has no attribute {name!r}")
    return getattr(import_module(f"reptile.{_MODULES_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return sorted(_MODULES_BY_NAME)
