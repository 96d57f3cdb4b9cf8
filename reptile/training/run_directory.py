"""The run directory: the checkpoints that a run resumes from, and its final outputs."""

import json
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from reptile.errors import UserError, format_list
from reptile.modeling.builtin_models import MODEL_FILE
from reptile.modeling.model import Model
from reptile.reporting.history import EVENTS_FILE
from reptile.system.files import AnyPath, PathLike, append_missing_bytes, resolve_path, write_file
from reptile.system.hdf5 import CorruptFileError
from reptile.system.locking import lock_directory
from reptile.system.process import is_inside_ray_job
from reptile.training.checkpoint import Checkpoint
from reptile.training.plan import RUN_HASH_LENGTH, TrainingPlan

logger = logging.getLogger(__name__)

RESULT_FILE = "result.json"
REPORT_FILE = "report.html"
RECIPE_FILE = "recipe.toml"
METRICS_FILE = "metrics.jsonl"
OUTPUT_FILES = (RECIPE_FILE, MODEL_FILE, METRICS_FILE, REPORT_FILE, RESULT_FILE)

_RETAINED_CHECKPOINT_COUNT = 2


class RunDirectory:
    """The locked directory of one run. Create it with `RunDirectory.open`.

    Attributes:
        path: A local path or a URI.
    """

    def __init__(self, path: AnyPath, plan: TrainingPlan, verify_lock: Callable[[], None]) -> None:
        """Wrap `path`, the directory of `plan`. `verify_lock` raises if its lock was lost."""
        self.path = path
        self._plan = plan
        self._verify_lock = verify_lock
        self._corrupt_checkpoint_names: set[str] = set()

    @classmethod
    @contextmanager
    def open(cls, path: AnyPath, plan: TrainingPlan) -> Iterator[Self]:
        """Create the directory if necessary, and lock it for the block.

        Args:
            path: A local path or a URI.
            plan: The run that will write to it.

        Yields:
            The run directory.

        Raises:
            UserError: If another driver holds the lock, or the run would overwrite a user's file.
        """
        existing_files = [name for name in OUTPUT_FILES if (path / name).exists()]
        is_finished_run = MODEL_FILE in existing_files and RESULT_FILE in existing_files
        if existing_files and not is_finished_run and not _list_checkpoints(path):
            raise UserError(
                f"{path} is not a run directory, and holds {format_list(existing_files)}. "
                "Choose another --out."
            )
        if isinstance(path, Path):
            path.mkdir(parents=True, exist_ok=True)
        with lock_directory(path) as verify_lock:
            if isinstance(path, Path):
                _delete_partial_files(path)
            yield cls(path, plan, verify_lock)

    def load_result(self) -> dict[str, Any] | None:
        """Return the contents of the result file, or None if the run has not finished.

        Raises:
            UserError: If the directory holds the model of a different run.
        """
        if not (self.path / MODEL_FILE).exists():
            return None
        self._validate_same_run(Model.load(self.path / MODEL_FILE))
        result_path = self.path / RESULT_FILE
        return json.loads(result_path.read_bytes()) if result_path.exists() else None

    def load_latest_checkpoint(self) -> Checkpoint | None:
        """Return the newest intact checkpoint, or None if the run has no checkpoints.

        Raises:
            UserError: If it belongs to a different run, or every checkpoint is corrupt.
        """
        paths = _list_checkpoints(self.path)
        for path in reversed(paths):
            try:
                checkpoint = Checkpoint.load(path)
            except CorruptFileError:
                self._corrupt_checkpoint_names.add(path.name)
                logger.warning("The checkpoint %s is corrupt; trying the previous one.", path)
            else:
                return self._prepare_resume(checkpoint)
        if paths:
            raise UserError(f"Every checkpoint in {self.path} is corrupt. Choose another --out.")
        return None

    def save_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Write `checkpoint` and the metrics up to it, and delete the obsolete checkpoints."""
        name = f"step-{checkpoint.model.step:09}.h5"
        # Written first, because a checkpoint is what identifies an unfinished run's directory.
        self.write_file(f"checkpoints/{name}", checkpoint.serialize())
        if not (self.path / RECIPE_FILE).exists():
            self.write_file(RECIPE_FILE, self._plan.recipe.to_toml().encode())
        self.write_file(METRICS_FILE, checkpoint.history.to_json_lines())
        append_missing_bytes(self.path / EVENTS_FILE, checkpoint.history.to_tensorboard_events())
        self._delete_obsolete_checkpoints(name)

    def save_result(self, result: Mapping[str, Any]) -> None:
        """Write `result` as JSON. This marks the run finished, so it must be the last write."""
        self.write_file(RESULT_FILE, json.dumps(result, indent=2).encode())

    def write_file(self, name: str, content: bytes) -> None:
        """Write `content` atomically to the relative path `name`, if the lock is still held."""
        self._verify_lock()
        write_file(self.path / name, content)

    def _prepare_resume(self, checkpoint: Checkpoint) -> Checkpoint:
        model = checkpoint.model
        self._validate_same_run(model)
        logger.info("Resuming %s from step %s.", self.path, f"{model.step:,}")
        provenance = self._plan.provenance
        if model.provenance.data_sha256 == provenance.data_sha256:
            return checkpoint
        logger.info("An earlier release started this run. It continues on the rebuilt store.")
        return replace(checkpoint, model=replace(model, provenance=provenance))

    def _delete_obsolete_checkpoints(self, latest_name: str) -> None:
        corrupt_names = self._corrupt_checkpoint_names - {latest_name}
        self._corrupt_checkpoint_names = set()
        paths = _list_checkpoints(self.path)
        intact_names = [
            path.name
            for path in paths
            if path.name <= latest_name and path.name not in corrupt_names
        ]
        obsolete_names = corrupt_names.union(intact_names[:-_RETAINED_CHECKPOINT_COUNT])
        for path in paths:
            if path.name in obsolete_names:
                path.unlink()

    def _validate_same_run(self, model: Model) -> None:
        if differences := self._plan.list_differences(model):
            raise UserError(
                f"{self.path} holds a different run: {format_list(differences)}.\n"
                "Repeat its settings to resume it, or choose another --out."
            )


def resolve_run_directory(path: PathLike) -> AnyPath:
    """Resolve a run directory's path.

    Args:
        path: A local path or a URI.

    Returns:
        `path`. Inside a Ray job, whose working directory Ray deletes, a relative path is placed
        under ~/reptile.
    """
    directory = resolve_path(path)
    if is_inside_ray_job() and isinstance(directory, Path):
        return Path.home() / "reptile" / directory
    return directory


def find_run_directory(plan: TrainingPlan, output_directory: PathLike | None) -> AnyPath:
    """Choose the directory of a run.

    Args:
        plan: The run.
        output_directory: The user's choice, if any.

    Returns:
        `output_directory` if given. Otherwise the directory under runs/ that already holds this
        run, which another release may have named differently, or else the default name.
    """
    if output_directory:
        return resolve_run_directory(output_directory)
    default_directory = resolve_run_directory(Path("runs", plan.default_run_name))
    if default_directory.exists():
        return default_directory
    pattern = f"{plan.source_slug}-*-{'[0-9a-f]' * RUN_HASH_LENGTH}"
    for directory in _sort_by_name(default_directory.parent.glob(pattern)):
        checkpoint_paths = _list_checkpoints(directory)
        with suppress(UserError):  # an unreadable checkpoint of another run is no obstacle
            if checkpoint_paths and not plan.list_differences(Model.load(checkpoint_paths[-1])):
                return directory
    return default_directory


def _list_checkpoints(directory: AnyPath) -> list[AnyPath]:
    """List checkpoints, oldest first."""
    return _sort_by_name((directory / "checkpoints").glob("step-*.h5"))


def _sort_by_name(paths: Iterable[AnyPath]) -> list[AnyPath]:
    return sorted(paths, key=lambda path: path.name)


def _delete_partial_files(directory: Path) -> None:
    """Delete the temporary files of a driver that was killed during a write."""
    for pattern in (".*.partial", "checkpoints/.*.partial"):
        for path in list(directory.glob(pattern)):
            path.unlink()
