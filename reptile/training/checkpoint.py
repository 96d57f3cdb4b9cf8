"""The resumable state of a run, and its file format."""

from dataclasses import dataclass, replace
from typing import Self

from reptile.algorithm.meta_optimizer import MetaState, Parameters
from reptile.data.migrations import open_migrated
from reptile.modeling.model import Model
from reptile.reporting.history import TrainingHistory
from reptile.system.arrays import Float32Array
from reptile.system.files import AnyPath


@dataclass(frozen=True)
class Checkpoint:
    """The complete meta-state after a step, and the metrics up to it.

    Attributes:
        model: The uncalibrated model at that step.
        velocity: The outer optimizer's momentum, shape (weights,); empty without momentum.
        history: The metrics so far.
        best_parameters: The parameters at `history.best_record`, if early stopping is enabled.
    """

    model: Model
    velocity: Float32Array
    history: TrainingHistory
    best_parameters: Parameters | None = None

    @classmethod
    def from_initial_model(cls, model: Model) -> Self:
        """Create the checkpoint at step 0 of a run that starts from `model`."""
        state = MetaState.create(model.parameters, model.recipe.meta)
        return cls(model, state.velocity, TrainingHistory())

    @property
    def meta_state(self) -> MetaState:
        """The state that the next meta-step starts from."""
        return MetaState(self.model.step, self.model.parameters, self.velocity)

    @property
    def selected_model(self) -> Model:
        """The best model by validation if early stopping is enabled, otherwise the latest."""
        best_record = self.history.best_record
        if self.best_parameters is None or best_record is None:
            return self.model
        return replace(self.model, step=best_record.step, parameters=self.best_parameters)

    def serialize(self) -> bytes:
        """Return the checkpoint file. `Model.load` can read it too."""
        arrays = {"velocity": self.velocity}
        if self.best_parameters is not None:
            arrays |= self.best_parameters.to_arrays(prefix="best_")
        return self.model.serialize("checkpoint", {"history": self.history.to_dict()}, arrays)

    @classmethod
    def load(cls, path: AnyPath) -> Self:
        """Read a checkpoint file.

        Args:
            path: A local or remote path.

        Returns:
            The checkpoint.

        Raises:
            CorruptFileError: If the file is truncated or fails its checksum.
            UserError: If it is missing, unreachable or of another kind.
        """
        with open_migrated(path, "checkpoint") as file:
            best_parameters = None
            if "best_weights" in file.arrays:
                best_parameters = Parameters.from_arrays(file.arrays, prefix="best_")
            return cls(
                model=Model.from_hdf5(file),
                velocity=file.read_array("velocity"),
                history=TrainingHistory.from_dict(file.header["history"]),
                best_parameters=best_parameters,
            )
