"""Real datasets, sampled into support and query sets and written as class directories."""

import csv
import shutil
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

ARCHIVES = ("grocery.zip", "signs.zip", "maths.zip", "omniglot/images_evaluation.zip")

type PathsByClass = dict[str, list[Path]]


class Task(NamedTuple):
    """The image paths of a support set and a query set."""

    support: PathsByClass
    queries: PathsByClass

    def select_known_classes(self, seed: int, class_count: int | None = None) -> Self:
        """Keep the support of `class_count` random classes (default: half), and all queries."""
        labels = np.random.default_rng(seed).permutation(sorted(self.support))
        known_labels = labels[: class_count or len(labels) // 2]
        return self._replace(support={label: self.support[label] for label in known_labels})

    def subsample_unknown_queries(self) -> Self:
        """Keep only one query of each class that has no support."""
        queries = {
            label: paths if label in self.support else paths[:1]
            for label, paths in self.queries.items()
        }
        return self._replace(queries=queries)


class Datasets:
    """The `ARCHIVES` of `data_directory`, extracted into `temporary_directory`."""

    def __init__(self, data_directory: Path, temporary_directory: Path) -> None:
        self._root = temporary_directory
        for archive in ARCHIVES:
            shutil.unpack_archive(data_directory / archive, temporary_directory)

    def list_alphabets(self) -> list[str]:
        """Return the dataset name of each of Omniglot's evaluation alphabets."""
        directories = self._root.glob("images_evaluation/*")
        return sorted(f"images_evaluation/{directory.name}" for directory in directories)

    def sample_task(self, name: str, seed: int, shots: int = 5) -> Task:
        """Sample a support set over all classes of a dataset.

        Args:
            name: "grocery", "signs", "maths" or one of `list_alphabets()`.
            seed: Seeds the choice of examples.
            shots: Support examples for each class.

        Returns:
            A task whose queries are the other images, or for "grocery" its test split.
        """
        rng = np.random.default_rng(seed)
        classes = self._list_classes("grocery/train" if name == "grocery" else name)
        shuffled = {label: list(rng.permutation(paths)) for label, paths in classes.items()}
        support = {label: paths[:shots] for label, paths in shuffled.items()}
        if name == "grocery":
            return Task(support, self._list_classes("grocery/test"))
        return Task(support, {label: paths[shots:] for label, paths in shuffled.items()})

    def write_class_directories(self, classes: PathsByClass) -> Path:
        """Hard-link `classes` into a new directory of class directories, and return its path."""
        root = Path(tempfile.mkdtemp(dir=self._root))
        for label, paths in classes.items():
            for path in paths:
                (root / label).mkdir(parents=True, exist_ok=True)
                (root / label / get_link_name(path)).hardlink_to(path)
        return root

    def _list_classes(self, name: str) -> PathsByClass:
        root = self._root / name
        classes = defaultdict(list)
        if name == "maths":
            for row in csv.DictReader((root / "labels.csv").read_text().splitlines()):
                classes[row["label"]].append(root / row["file"])
        else:
            for path in sorted(root.rglob("*.[jp][pn]g")):
                classes[path.parent.name].append(path)
        return dict(classes)


def get_link_name(path: Path) -> str:
    """Return the file name that `write_class_directories` gives an image in any class."""
    return f"{path.parent.name}-{path.name}"
