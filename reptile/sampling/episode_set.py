"""Fixed episodes, and their file format."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from reptile.data.fingerprints import Fingerprints
from reptile.data.input_spec import InputSpec
from reptile.data.migrations import open_migrated
from reptile.sampling.episode import Episode, EpisodeIndices
from reptile.system.arrays import AnyArray, IndexArray
from reptile.system.files import PathLike, resolve_path, write_file
from reptile.system.hdf5 import serialize_hdf5
from reptile.system.overwrite_guard import reserve_output_path


@dataclass(frozen=True)
class EpisodeSet:
    """Fixed episodes that carry their own examples, so that results on them compare exactly.

    Attributes:
        inputs: Each distinct example once, shape (examples, ...).
        rows: Their row indices in the original dataset, shape (examples,).
        positions: Indices into `inputs`, shape (episodes, max ways, shots + queries), with
            PADDING_INDEX in unused cells.
        classes: The original labels, shape (episodes, max ways).
        shots: Maximum support examples per class.
        split: The store split that the episodes came from, or "".
        within_group: Whether each episode's classes come from one group.
        preprocessing: The preprocessing already applied to the inputs, or None for raw inputs.
        fingerprints: Shape (examples,), if the episodes came from a store.
        targets: Regression targets, shape (examples,), or None for classification.
    """

    inputs: AnyArray
    rows: IndexArray
    positions: IndexArray
    classes: AnyArray
    shots: int
    split: str = ""
    within_group: bool = False
    preprocessing: InputSpec | None = None
    fingerprints: Fingerprints | None = None
    targets: AnyArray | None = None

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, episode_index: int) -> Episode:
        indices = self.get_indices(operator.index(episode_index))
        return indices.gather_episode(self.inputs, self.rows, self.fingerprints, self.preprocessing)

    def __iter__(self) -> Iterator[Episode]:
        return (self[episode_index] for episode_index in range(len(self)))

    def get_indices(self, episode_index: int) -> EpisodeIndices:
        """Return episode `episode_index` as indices into `inputs`, without copying examples."""
        return EpisodeIndices.from_grid(
            self.classes[episode_index], self.positions[episode_index], self.shots, self.targets
        )

    def save(self, path: PathLike) -> None:
        """Write the episodes to an HDF5 file.

        Args:
            path: A local path or a URI. An existing episodes file is replaced.

        Raises:
            UserError: If `path` holds another kind of file, or is not writable.
        """
        output_path = resolve_path(path)
        with reserve_output_path(output_path, "episodes", overwrite=True):
            write_file(output_path, self._serialize_file())

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read episodes written by `save` or by `reptile evaluate --save-episodes`.

        Args:
            path: A local path or a URI.

        Returns:
            The episodes, held in memory.

        Raises:
            UserError: If the file is missing, corrupt or of another kind.
        """
        with open_migrated(resolve_path(path), "episodes") as file:
            spec_dict = file.header["preprocessing"]
            return cls(
                inputs=file.read_array("inputs"),
                rows=file.read_array("rows"),
                positions=file.read_array("positions"),
                classes=np.array(file.header["names"])[file.read_array("classes")],
                shots=file.header["shots"],
                split=file.header["split"],
                within_group=file.header["within_group"],
                preprocessing=InputSpec.from_dict(spec_dict) if spec_dict else None,
                fingerprints=file.read_optional_array("marks"),
                targets=file.read_optional_array("targets"),
            )

    def _serialize_file(self) -> bytes:
        class_names, class_indices = np.unique(self.classes, return_inverse=True)
        header = {
            "names": class_names.tolist(),
            "shots": self.shots,
            "split": self.split,
            "within_group": self.within_group,
            "preprocessing": self.preprocessing.to_dict() if self.preprocessing else None,
        }
        arrays = {
            "inputs": self.inputs,
            "rows": self.rows,
            "positions": self.positions,
            "marks": self.fingerprints,
            "targets": self.targets,
            "classes": class_indices,
        }
        present_arrays = {name: array for name, array in arrays.items() if array is not None}
        return serialize_hdf5("episodes", header, present_arrays)
